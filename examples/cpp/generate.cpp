// Answers a question with a target and a drafter, both GGUF files.
#include <pydflash/chat.h>
#include <pydflash/generator.h>

#include <iostream>

int main(int argc, char** argv) try {
    if (argc != 4) throw std::invalid_argument("usage: generate TARGET.gguf DRAFT.gguf QUESTION");
    pydflash::Generator generator(argv[1], {.path = argv[2]});

    const pydflash::ChatTemplate chat_template(generator.tokenizer());

    pydflash::Request request;
    request.prompt = chat_template.render({pydflash::chat_messages({{"user", argv[3]}})}).tokens;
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
