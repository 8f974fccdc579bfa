// Runs the Markov head's steps for one batch of rows. A step picks a token from base logits + w2 * query,
// where the query comes from w1's row for the token before.
#pragma once

#include "heads/vocabulary.h"
#include "pydflash/markov.h"

namespace pydflash {

class MarkovChain::Walk {
public:
    // Optional outputs: ids and logits [rows, steps, k], and pairs [rows, steps, k, k]. A gated or rnn head
    // writes them as [steps, rows, ...], and fills only the first row of each k x k table.
    struct Candidates {
        Array ids, logits, pairs;
    };

    Walk(const MarkovChain& head, Call& call, const Inputs& all, int64_t first, int rows, const Steps& out);

    const Array& hidden() const { return hidden_; }

    // Scores the whole vocabulary at each step. `first_logits` [rows], if given, gets the first picks'
    // logits.
    void over_all_tokens(const Array& first_logits = {});

    // Scores only the k best base logits of each step.
    void over_top_k(int k, const Candidates& out = {});

private:
    Ints previous(int step) const;
    Sampling sampling(int step) const;
    Gather lookup(int step) const;
    Rows query(int step);  // of a gated or rnn head; a vanilla head's query is the lookup itself
    void make_base_logits();

    const MarkovChain& head_;
    Call& call_;
    const int rows_, steps_;
    Array base_, hidden_, cache_, tokens_, embeddings_;
    bool wants_tokens_, wants_embeddings_;
    Ints anchors_;
    Sampling sampling_;

    // For a gated or rnn head. The input is [hidden; embedding], or the rnn's [state; embedding; hidden].
    Array mix_input_, mix_logits_, query_;
};

}  // namespace pydflash
