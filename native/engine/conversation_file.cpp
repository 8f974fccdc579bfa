// The file of a saved conversation. All numbers are little-endian.
//
//   "PYDFCONV", and then the format version and the header's length, as uint64
//   the header, as a blob; see header_of()
//   each blob of the state
//
// A blob is cut into frames of up to 4 MiB. Each is followed by its XXH3 hash, whose seed is the frame's
// place in the file. Later releases must go on reading the header of version 1. The state may change freely,
// since only the build that wrote it uses it.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <bit>
#include <cstring>
#include <filesystem>
#include <utility>

#include "core/checks.h"
#include "core/hash.h"
#include "core/threads.h"
#include "engine/conversation.h"

namespace pydflash {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr std::string_view kConversationMagic = "PYDFCONV";
constexpr uint64_t kConversationVersion = 1;
constexpr size_t kPrefixBytes = 24, kFrameBytes = 4 << 20;
constexpr size_t kMostHeaderBytes = 256 << 20;  // four times the longest context's tokens
constexpr size_t kMostBlobs = 1 << 20;

// A blob's length with its hashes.
size_t framed_bytes(size_t bytes) {
    return bytes + (bytes + kFrameBytes - 1) / kFrameBytes * sizeof(uint64_t);
}

class OpenFile {
public:
    OpenFile(const std::string& path, int mode)
        : path_(path), descriptor_(open(path.c_str(), mode | O_CLOEXEC | O_NONBLOCK)) {
        if (descriptor_ < 0) fail("cannot open");
    }
    ~OpenFile() { close(descriptor_); }
    OpenFile(const OpenFile&) = delete;

    // Of anything but a regular file, it is 0.
    size_t size() const {
        struct stat state;
        if (fstat(descriptor_, &state) != 0) fail("cannot read");
        return S_ISREG(state.st_mode) ? state.st_size : 0;
    }

    void read(void* to, size_t bytes, size_t offset) const {
        for (size_t done = 0; done < bytes;) {
            const ssize_t count =
                pread(descriptor_, static_cast<char*>(to) + done, bytes - done, offset + done);
            if (count < 0 && errno != EINTR) fail("cannot read");
            require(count != 0, "the saved conversation is cut short");
            done += std::max<ssize_t>(count, 0);
        }
    }

    void append(std::string_view bytes) {
        while (!bytes.empty()) {
            const ssize_t count = write(descriptor_, bytes.data(), bytes.size());
            if (count < 0 && errno != EINTR) fail("cannot write");
            bytes.remove_prefix(std::max<ssize_t>(count, 0));
            written += std::max<ssize_t>(count, 0);
        }
    }

    size_t written = 0;

private:
    [[noreturn]] void fail(const char* what) const {
        throw std::filesystem::filesystem_error(what, path_, {errno, std::generic_category()});
    }

    const std::string path_;
    const int descriptor_;
};

void put(std::string& bytes, uint64_t number) {
    bytes.append(reinterpret_cast<const char*>(&number), sizeof(number));
}

// Its length, and then its items.
template <class Items>
void put_list(std::string& bytes, const Items& items) {
    put(bytes, items.size());
    bytes.append(reinterpret_cast<const char*>(items.data()), std::span(items).size_bytes());
}

class HeaderReader {
public:
    explicit HeaderReader(std::string_view bytes) : left_(bytes) {}

    uint64_t number(uint64_t most = UINT64_MAX) {
        uint64_t value;
        std::memcpy(&value, take(sizeof(value)), sizeof(value));
        require(value <= most, "the saved conversation's header is damaged");
        return value;
    }

    template <class Items>
    Items list() {
        Items items(number(left_.size() / sizeof(typename Items::value_type)), {});
        const std::span bytes = std::as_writable_bytes(std::span(items));
        std::copy_n(reinterpret_cast<const std::byte*>(take(bytes.size())), bytes.size(), bytes.begin());
        return items;
    }

private:
    const char* take(size_t bytes) {
        require(bytes <= left_.size(), "the saved conversation's header is damaged");
        const char* first = left_.data();
        left_.remove_prefix(bytes);
        return first;
    }

    std::string_view left_;
};

std::string header_of(const Conversation::Content& content) {
    std::string bytes;
    put_list(bytes, content.prompt);
    put_list(bytes, content.cache_salt);
    put(bytes, content.text);
    put(bytes, content.arithmetic);
    put(bytes, content.images.size());
    for (const Image& image : content.images) {
        put(bytes, image.width);
        put(bytes, image.height);
        put_list(bytes, image.hash);
    }
    put_list(bytes, content.state.numbers);
    std::vector<uint64_t> sizes;
    for (const Blob& blob : content.state.blobs) sizes.push_back(blob.size());
    put_list(bytes, sizes);
    return bytes;
}

// Fills in all but the blobs, and gives their sizes.
std::vector<uint64_t> parse_header(std::string_view bytes, Conversation::Content& content) {
    HeaderReader header(bytes);
    content.prompt = header.list<std::vector<int32_t>>();
    content.cache_salt = header.list<std::string>();
    content.text = header.number();
    content.arithmetic = header.number();
    content.images.resize(header.number(kMaxImages));
    for (Image& image : content.images) {
        image.width = header.number(INT32_MAX);
        image.height = header.number(INT32_MAX);
        image.hash = header.list<std::string>();
    }
    content.state.numbers = header.list<std::vector<int32_t>>();
    std::vector<uint64_t> sizes = header.list<std::vector<uint64_t>>();
    require(sizes.size() <= kMostBlobs, "the saved conversation's header is damaged");
    return sizes;
}

void write_blob(OpenFile& file, const Blob& blob) {
    std::string frame;
    const auto end_frame = [&] {
        put(frame, hash_of(frame, file.written));
        file.append(frame);
        frame.clear();
    };
    for (std::span<const uint8_t> piece : blob.pieces) {
        while (!piece.empty()) {
            const size_t bytes = std::min(piece.size(), kFrameBytes - frame.size());
            frame.append(reinterpret_cast<const char*>(piece.data()), bytes);
            piece = piece.subspan(bytes);
            if (frame.size() == kFrameBytes) end_frame();
        }
    }
    if (!frame.empty()) end_frame();
}

// Touching new pages takes most of a read's time, and huge ones are far fewer.
std::shared_ptr<void> memory_for_blob(size_t bytes) {
    void* memory;
    if (posix_memalign(&memory, bytes < kFrameBytes ? 64 : kFrameBytes, std::max<size_t>(bytes, 1)))
        throw OutOfMemory("there is no host memory for the saved conversation");
    if (bytes >= kFrameBytes) madvise(memory, bytes, MADV_HUGEPAGE);
    return {memory, std::free};
}

Blob read_blob(const OpenFile& file, size_t offset, size_t bytes) {
    const std::shared_ptr<void> memory = memory_for_blob(bytes);
    parallel_for((bytes + kFrameBytes - 1) / kFrameBytes, default_threads(), [&](int frame) {
        const size_t first = frame * kFrameBytes, size = std::min(kFrameBytes, bytes - first);
        const size_t place = offset + framed_bytes(first);
        char* data = static_cast<char*>(memory.get()) + first;
        uint64_t hash;
        file.read(data, size, place);
        file.read(&hash, sizeof(hash), place + size);
        require(hash == hash_of({data, size}, place),
                "the saved conversation is damaged: a checksum is wrong");
    });
    return Blob::of(memory, bytes);
}

}  // namespace

void Conversation::write(const std::string& path) const {
    const std::string header = header_of(*content_);
    std::string prefix(kConversationMagic);
    put(prefix, kConversationVersion);
    put(prefix, header.size());
    OpenFile file(path, O_WRONLY | O_TRUNC);
    file.append(prefix);
    write_blob(file, Blob::copy_of(header));
    for (const Blob& blob : content_->state.blobs) write_blob(file, blob);
}

Conversation Conversation::read(const std::string& path) {
    const OpenFile file(path, O_RDONLY);
    const size_t file_bytes = file.size();
    std::string prefix(kPrefixBytes, 0);
    if (file_bytes >= kPrefixBytes) file.read(prefix.data(), kPrefixBytes, 0);
    require(prefix.starts_with(kConversationMagic), "the file is no conversation that pydflash has saved");
    HeaderReader numbers(std::string_view(prefix).substr(kConversationMagic.size()));
    const uint64_t version = numbers.number();
    require(version == kConversationVersion, "the saved conversation has format version ", version,
            ", which needs a newer pydflash, or it is damaged");

    // Nothing is allocated for bytes that the file does not have.
    size_t end = kPrefixBytes;
    const auto count_in = [&](uint64_t bytes) {
        require(bytes <= file_bytes && framed_bytes(bytes) <= file_bytes - end,
                "the saved conversation is cut short");
        return std::exchange(end, end + framed_bytes(bytes));
    };
    const size_t header_bytes = numbers.number(kMostHeaderBytes);
    const Blob header = read_blob(file, count_in(header_bytes), header_bytes);
    const auto content = std::make_shared<Content>();
    const std::vector<uint64_t> sizes =
        parse_header({static_cast<const char*>(header.owner.get()), header_bytes}, *content);
    std::vector<size_t> offsets;
    for (uint64_t bytes : sizes) offsets.push_back(count_in(bytes));
    require(end == file_bytes, "the saved conversation is damaged: it goes on after its end");
    for (size_t i = 0; i < sizes.size(); i++) content->state.add(read_blob(file, offsets[i], sizes[i]));
    return Conversation(content);
}

}  // namespace pydflash
