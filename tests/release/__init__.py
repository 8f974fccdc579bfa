"""Files that earlier releases wrote. They must keep opening, so never write them again."""
