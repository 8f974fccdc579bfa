// The CPU time of the lookup's work in a round, without a model: the tree, and learning from the round.
//
// In a checkout, with LLAMA the pinned source and LIB the package's lib folder:
//   c++ -std=c++20 -O3 -Inative{,/include} -I$LLAMA/ggml/include benchmarks/lookup.cpp -L$LIB -lpydflash
//   git ls-files '*.cpp' '*.py' | xargs cat | LD_LIBRARY_PATH=$LIB ./a.out
//
// The words and signs of the input stand for tokens, and the text goes on as the input does. The target's
// runners-up are made up.
#include <ctime>
#include <iostream>
#include <map>
#include <random>

#include "speculation/merger.h"

using namespace pydflash;

namespace {

constexpr int kAnswer = 8192;

std::vector<int32_t> read_tokens() {
    std::vector<int32_t> tokens;
    std::map<std::string, int32_t> numbers;
    std::string word;
    for (char c; std::cin.get(c);) {
        const bool goes_on =
            !word.empty() && (std::isalpha(c) || c == ' ') && (word.back() == ' ' || c != ' ');
        if (!goes_on && !word.empty()) {
            tokens.push_back(numbers.try_emplace(word, numbers.size()).first->second);
            word.clear();
        }
        word += c;
    }
    return tokens;
}

double cpu_microseconds() {
    timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

void measure(const std::vector<int32_t>& text, int context, int budget) {
    Calibration calibration;
    Recycler recycler;
    const double start = cpu_microseconds();
    Merger merger(calibration, &recycler, std::span(text).first(context), context + kAnswer + budget, 0, 0);
    const double indexing = cpu_microseconds() - start;

    std::mt19937 random;
    double drafting = 0, learning = 0;
    int rounds = 0, length = context;
    for (; length < context + kAnswer; rounds++) {
        drafting -= cpu_microseconds();
        const Tree tree = merger.merge({budget, budget, budget}).tree;
        drafting += cpu_microseconds();

        std::vector<std::array<Key, Recycler::kTokens>> rows(tree.size());
        std::vector<bool> in_text(tree.size());
        for (auto& row : rows) {
            for (int i = 0; i < Recycler::kTokens; i++) row[i] = make_key(-i, text[random() % text.size()]);
        }
        const int first = length;
        for (int node = 0; node >= 0; node = tree.child(node, text[length++]))
            in_text[node] = true, rows[node][0] = make_key(0, text[length]);

        learning -= cpu_microseconds();
        merger.accept(std::span(text).subspan(first, length - first));
        for (int node = 0; node < tree.size(); node++) merger.recycle(node, rows[node], in_text[node]);
        learning += cpu_microseconds();
    }
    std::printf("%7d %6d %14.2f %7.1f %11.1f %8.1f %9.1f\n", context, budget,
                1.0 * (length - context) / rounds, drafting / rounds, learning / rounds,
                (drafting + learning) / rounds, indexing / 1e3);
}

}  // namespace

int main() {
    const std::vector<int32_t> text = read_tokens();
    if (text.size() < 131072 + 2 * kAnswer) {
        std::cerr << "the input has " << text.size() << " tokens, which is too few\n";
        return 1;
    }
    std::puts("context budget tokens a round tree us learning us round us prompt ms");
    for (int budget : {7, 31, 63}) {
        for (int context : {1024, 131072}) measure(text, context, budget);
    }
}
