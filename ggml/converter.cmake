# Copies llama.cpp's converters, and the data that they read, to where pydflash/formats/converter.py runs them.
set(converter_folder "${CMAKE_CURRENT_BINARY_DIR}/llama.cpp")
file(COPY "${llama_source}/convert_hf_to_gguf.py" "${llama_source}/convert_lora_to_gguf.py" "${llama_source}/conversion"
     DESTINATION "${converter_folder}" PATTERN __pycache__ EXCLUDE)
file(COPY "${llama_source}/gguf-py/gguf" DESTINATION "${converter_folder}/gguf-py"
     PATTERN __pycache__ EXCLUDE PATTERN scripts EXCLUDE)
file(COPY "${llama_source}/models/templates" "${llama_source}/models/ggml-vocab-gpt-neox.gguf"
          "${llama_source}/models/ggml-vocab-llama-spm.gguf" DESTINATION "${converter_folder}/models")
