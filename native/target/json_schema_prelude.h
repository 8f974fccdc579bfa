// Goes before llama.cpp's json-schema-to-grammar.cpp, which only prints a warning where it leaves part of a
// schema out.
#pragma once

#include <common.h>

#include <cstdio>
#include <stdexcept>

#define fprintf(stream, format, reason) throw std::invalid_argument(reason)
