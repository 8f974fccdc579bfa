// The cost of a pass on this machine, by its size, as measured while it runs.
#pragma once

#include <cstdint>
#include <map>

namespace pydflash {

// Sizes are measured at steps: 1, 2, 3, 4, 6, 8, 12, ..., or at powers of two where rows come in tiles.
class Costs {
public:
    explicit Costs(bool tiled) : tiled_(tiled) {}

    int next_step(int size) const;  // the first above `size`

    // A size that has not run lately gets a figure on the cheap side, which earns it a try. 0: none has run.
    double seconds(int size) const;

    // True if the timing shows that the machine was busy before. All sizes then get another try.
    bool record(int size, double seconds);

private:
    struct Entry {
        double cost = 0;  // in units of scale_
        int samples = 0;
        int64_t time = 0;  // of the last, counted in samples of any size
    };

    bool stale(const Entry& entry) const;
    double cost_of_step(int step) const;
    std::pair<int, int> steps_around(int size) const;

    bool tiled_;
    std::map<int, Entry> entries_;
    double scale_ = 1;  // follows the machine's load, which slows all sizes alike
    int64_t time_ = 0;
};

}  // namespace pydflash
