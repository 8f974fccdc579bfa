// Continues a prompt with a target and a drafter, both GGUF files.
#include <pydflash/generator.h>

#include <iostream>

int main(int argc, char** argv) try {
    if (argc != 4) throw std::invalid_argument("usage: generate TARGET.gguf DRAFT.gguf PROMPT");
    pydflash::Generator generator(argv[1], {.path = argv[2]});

    pydflash::Request request;
    request.prompt = generator.tokenizer().tokenize(argv[3], true, true);
    request.max_tokens = 32;
    request.temperature = 0;
    generator.submit(request);

    pydflash::Stats stats;
    while (generator.waiting() || generator.running()) {
        for (const pydflash::Event& event : generator.step()) {
            if (event.error) std::rethrow_exception(event.error);
            std::cout << event.text << std::flush;
            stats = event.stats;
        }
    }
    std::cerr << '\n' << stats.tokens << " tokens in " << stats.rounds << " rounds\n";
} catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
}
