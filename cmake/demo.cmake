# The default model, laid out beside the programs as it is once installed: a tiny K3 with random weights.
set(fixtures ${PROJECT_SOURCE_DIR}/tests/fixtures)
file(COPY ${fixtures}/tiny-k3/ ${fixtures}/tiny-tokenizer/tiktoken.model ${fixtures}/tiny-tokenizer/tokenizer_config.json
     DESTINATION ${PROJECT_BINARY_DIR}/share/kimid/models/demo PATTERN golden.* EXCLUDE)
