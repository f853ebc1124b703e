// From a pass's sequences to its ragged batch. `Runner._compute` is the specification; on a CPU its two
// dozen small array operations would take a twentieth of a draft round.
#pragma once
#include "attention.h"

typedef struct {
  const int32_t *texts, *table;  // [slots, text_width] and [slots, table_width]
  int32_t *cached;               // [slots]
  int32_t text_width, table_width, vocab;
} Slots;

typedef struct {
  int32_t tokens, rows, pages, width;
} Sizes;

// Fills `out` with the arrays in the order declared below. Returns its length, and does nothing but work out
// `sizes` if that is more than `room`.
int64_t pack_segments(const Slots *state, const int64_t *slots, const int64_t *counts, const int64_t *num_logits,
                      int sequences, Sizes *sizes, int32_t *out, int64_t room) {
  Sizes n = {0};
  for (int s = 0; s < sequences; s++) {
    int pages = (state->cached[slots[s]] + counts[s] + PAGE - 1) / PAGE;
    n.tokens += counts[s], n.rows += num_logits[s];
    n.pages = pages > n.pages ? pages : n.pages, n.width = counts[s] > n.width ? counts[s] : n.width;
  }
  n.pages = MIN((n.pages + 15) / 16 * 16, state->table_width);  // so that the sizes seldom change
  *sizes = n;
  const int64_t length = 3 * n.tokens + 4 * n.rows + (int64_t)sequences * (2 + n.pages) + 1;
  if (length > room) return length;

  int32_t *tokens = out, *positions = tokens + n.tokens, *places = positions + n.tokens;
  int32_t *rows = places + n.tokens, *row_slots = rows + n.rows, *row_positions = row_slots + n.rows;
  int32_t *fed = row_positions + n.rows, *starts = fed + n.rows, *lengths = starts + sequences + 1;
  int32_t *page_table = lengths + sequences, t = 0, r = 0;
  for (int64_t s = 0; s < sequences; s++) {
    const int32_t *text = state->texts + slots[s] * state->text_width;
    const int32_t *pages = state->table + slots[s] * state->table_width;
    const int end = lengths[s] = state->cached[slots[s]] + counts[s];
    starts[s] = t;
    for (int at = end - counts[s]; at < end; at++, t++) {
      tokens[t] = text[at] < state->vocab ? text[at] : 0;
      positions[t] = at, places[t] = pages[at / PAGE] * PAGE + at % PAGE;
      if (at >= end - num_logits[s]) rows[r] = t, row_slots[r] = slots[s], row_positions[r] = at, fed[r++] = text[at];
    }
    memcpy(page_table + s * n.pages, pages, n.pages * sizeof(int32_t));
    state->cached[slots[s]] = end;
  }
  starts[sequences] = t;
  return length;
}
