// What changes from pass to pass. It is one block of memory, so a GPU gets it in one copy, and a CUDA graph
// serves any context length and any shape of tree.
#pragma once

#include "kernels/program.h"

namespace pydflash {

// Keys are read in tiles, at fixed positions.
constexpr int kKeyTile = 16;

struct BatchRow {
    int token, position;
    int depth;  // in its slot's tree
    int cells[kMaxCaches];
    int rope[4];    // M-RoPE's positions, of which plain RoPE reads the first. After an image they lag behind
    int image_row;  // its row in the table of this pass's image embeddings; 0 for a token

    struct Visible {
        int begin, end;  // positions
        int first_partition, end_partition;
    } visible[kMaxMasks];
};

// The text up to a row, with the row itself.
struct RowText {
    int slot, length;  // positions from `length` on are rows of this pass:
    int path;          // the entry of Batch::paths for the first of them
};

// Attention of some queries that see the same keys, over the positions begin..end. They lie in one partition,
// except in a prompt task.
struct AttentionTask {
    int partition, begin, end;
    int first_query, queries;  // query i is head i % group of row i / group
    int slot, length;          // positions from `length` on are rows of this pass:
    int path;                  // the entry of Batch::paths for the first of them
};

// The recurrence visits a slot's tree one root-to-leaf path after another.
struct Visit {
    int row, depth;
    bool first;  // the visit that writes the row's output
};

struct Walk {
    int state;   // the slot's index in the recurrent states
    bool empty;  // the slot has no tokens, so its state counts as zeros
    int first_visit, visits;
};

struct alignas(16) Batch {
    // An array that follows this header.
    template <class T>
    struct List {
        int offset = 0, size = 0;
    };

    // A round's rows come first, and then those of prompts.
    List<BatchRow> rows;
    int round_rows = 0;
    int split_rows = 0;  // `tasks` serve the rows before this one, and `prompt_tasks` the others

    List<int> paths;
    List<AttentionTask> tasks[kMaxMasks], prompt_tasks[kMaxMasks];
    List<Walk> walks, prompt_walks;
    List<Visit> visits;
    List<uint8_t> embedding_rows[kMaxEmbeddings];
    List<RowText> texts;  // of each row
    int bytes = 0;

    template <class T>
    PYDFLASH_INLINE const T* operator[](const List<T>& list) const {
        return reinterpret_cast<const T*>(reinterpret_cast<const uint8_t*>(this) + list.offset);
    }

    PYDFLASH_INLINE const BatchRow& row(int i) const { return (*this)[rows][i]; }

    PYDFLASH_INLINE int cell(const AttentionLaunch& attention, const AttentionTask& task,
                             int position) const {
        if (position < task.length) return attention.cells(task.slot, position);
        return row((*this)[paths][task.path + position - task.length]).cells[attention.cache];
    }

    PYDFLASH_INLINE int cell(const IndexerLaunch& indexer, const RowText& text, int position) const {
        if (position < text.length) return indexer.cells(text.slot, position);
        return row((*this)[paths][text.path + position - text.length]).cells[indexer.cache];
    }

    // The table's row that a kEmbedding reads.
    PYDFLASH_INLINE const uint8_t* embedding(const Step& step, int i) const {
        const auto& [table, index, on_host] = step.embedding;
        if (on_host >= 0) return (*this)[embedding_rows[on_host]] + i * table.stride;
        const BatchRow& own = row(i);
        if (index == EmbeddingIndex::kImageRow) return table.row(own.image_row);
        return table.row(index == EmbeddingIndex::kPosition ? own.position : own.token);
    }
};

}  // namespace pydflash
