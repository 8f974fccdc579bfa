"""A dozen prompts that ask for a given file back with a small change."""

# The change, the file's language, and the file.
_CASES = [
    (
        "Rename the variable total to subtotal.",
        "python",
        '''
def invoice_amount(items, tax_rate, discount=0.0):
    """Returns what the customer owes, rounded to cents."""
    total = 0.0
    for name, price, count in items:
        if count < 0:
            raise ValueError(f"negative count for {name}")
        total += price * count
    if discount:
        total -= total * discount
    tax = total * tax_rate
    return round(total + tax, 2)
''',
    ),
    (
        "Change the default capacity from 128 to 512.",
        "python",
        """
from collections import OrderedDict

class Cache:
    def __init__(self, capacity=128):
        self.capacity = capacity
        self.entries = OrderedDict()

    def get(self, key):
        if key not in self.entries:
            return None
        self.entries.move_to_end(key)
        return self.entries[key]

    def put(self, key, value):
        self.entries[key] = value
        self.entries.move_to_end(key)
        if len(self.entries) > self.capacity:
            self.entries.popitem(last=False)
""",
    ),
    (
        "Add type hints to the function's arguments.",
        "python",
        """
import csv

def column_mean(path, column):
    values = []
    with open(path, newline="") as file:
        for row in csv.DictReader(file):
            cell = row[column].strip()
            if cell:
                values.append(float(cell))
    if not values:
        raise ValueError("the column is empty")
    return sum(values) / len(values)
""",
    ),
    (
        "Catch OSError instead of Exception.",
        "python",
        """
import logging
import time

def with_retries(action, attempts=3, delay=0.5):
    for attempt in range(1, attempts + 1):
        try:
            return action()
        except Exception as error:
            logging.warning("attempt %d failed: %s", attempt, error)
            if attempt == attempts:
                raise
            time.sleep(delay)
            delay *= 2
""",
    ),
    (
        "Replace var with let.",
        "javascript",
        """
function groupByOwner(tasks) {
  var groups = {};
  for (var i = 0; i < tasks.length; i++) {
    var task = tasks[i];
    if (task.done) {
      continue;
    }
    if (!groups[task.owner]) {
      groups[task.owner] = [];
    }
    groups[task.owner].push(task.title);
  }
  return groups;
}

module.exports = { groupByOwner };
""",
    ),
    (
        "Rename the function to find_index.",
        "c",
        """
#include <stddef.h>

/* Returns the place of key in a sorted array, or -1. */
int search(const int *values, size_t count, int key) {
    size_t low = 0, high = count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (values[middle] == key) {
            return (int)middle;
        } else if (values[middle] < key) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return -1;
}
""",
    ),
    (
        "Set the port to 9090.",
        "json",
        """
{
  "name": "weather-station",
  "version": "2.4.1",
  "server": {
    "host": "localhost",
    "port": 8080,
    "timeout_seconds": 30
  },
  "sensors": ["temperature", "humidity", "pressure", "wind"],
  "storage": {
    "folder": "readings",
    "keep_days": 90,
    "compress": true
  }
}
""",
    ),
    (
        "Change the number of replicas to 5.",
        "yaml",
        """
service: thumbnails
replicas: 2
image:
  name: thumbnails
  tag: stable
resources:
  memory: 512Mi
  cpu: 250m
environment:
  LOG_LEVEL: info
  MAX_WIDTH: 640
  MAX_HEIGHT: 480
health_check:
  path: /ready
  interval: 15s
  failures: 3
""",
    ),
    (
        "Show 25 rows instead of 10.",
        "sql",
        """
SELECT members.name,
       COUNT(loans.id) AS books_borrowed,
       MAX(loans.due_date) AS last_due
FROM members
JOIN loans ON loans.member_id = members.id
JOIN books ON books.id = loans.book_id
WHERE loans.returned_date IS NULL
  AND books.category <> 'reference'
GROUP BY members.name
HAVING COUNT(loans.id) > 1
ORDER BY books_borrowed DESC
LIMIT 10;
""",
    ),
    (
        "Change the heading to Summer Hours.",
        "html",
        """
<section class="hours">
  <h2>Opening Hours</h2>
  <p>The bakery is on the corner of Mill Lane, next to the post office.</p>
  <ul>
    <li>Monday to Friday: 7:00 to 18:00</li>
    <li>Saturday: 8:00 to 14:00</li>
    <li>Sunday: closed</li>
  </ul>
  <a href="order.html" class="button">Order a cake</a>
</section>
""",
    ),
    (
        "Keep backups for 30 days instead of 7.",
        "bash",
        """
#!/bin/bash
set -eu

source_folder="$1"
backup_folder="$2"
stamp=$(date +%Y-%m-%d)

mkdir -p "$backup_folder"
tar -czf "$backup_folder/notes-$stamp.tar.gz" "$source_folder"
echo "Saved the backup for $stamp"

# Remove the old ones.
find "$backup_folder" -name "notes-*.tar.gz" -mtime +7 -delete
""",
    ),
    (
        "Change Tuesday to Thursday.",
        "markdown",
        """
# Garden club notes

We met on Tuesday in the village hall, and nine members came.

## Decisions

- The seed swap moves to the first weekend of March.
- We will buy two more water butts for the north beds.
- Tools must be back in the shed before dark.

## Next time

Bring a list of the seeds that you can spare, and any empty pots.
""",
    ),
]

EDITS = [
    f"Here is a file:\n\n```{language}{text}```\n\n"
    f"{change} Give the whole file back, with nothing else changed."
    for change, language, text in _CASES
]
