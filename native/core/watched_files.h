// Model files whose weights are memory-mapped, and so change when somebody writes to the file.
#pragma once

#include <sys/stat.h>

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace pydflash {

class WatchedFiles {
public:
    // Also watches the later parts of a split GGUF. A path that does not open is left for the loader to
    // report.
    explicit WatchedFiles(const std::vector<std::string>& paths);
    ~WatchedFiles();
    WatchedFiles(const WatchedFiles&) = delete;

    // Runs work that reads the mappings, in any threads. It is a ModelError if a file has been written to,
    // before the work or during it. Renaming, replacing or deleting a file leaves its mapping as it was.
    void read(const std::function<void()>& work) const;

    // The path of a file whose size or modification time has changed, or null. A signal handler may call it.
    const char* changed() const;

    // A hash that tells these files from others, also after they have been moved or copied with their times.
    // It takes in their sizes, their modification times and samples of their bytes.
    uint64_t identity() const;

private:
    struct File {
        std::string path;
        int descriptor;
        struct stat first;
    };

    void check() const;

    std::vector<File> files_;
};

}  // namespace pydflash
