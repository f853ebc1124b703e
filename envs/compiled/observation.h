// A world's state, and what follows from it at the start of a step: engine/control/observation.py.
#include <math.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define NUM_CUTOFFS COUNT(CUTOFFS)
#define BAND_KNOTS (COUNT(KNOTS) + MAX_MATCH + 1)

typedef struct {
  int64_t budget, rounds;
  double floor, length_penalty;
  bool is_uniform, uses_main[SLOTS], is_lost[SLOTS];
  int main_depths[SLOTS], lookup_depths[SLOTS];
  double worths[SLOTS], leeway[SLOTS];
} Advice;

// A step's drafts, until the controller may know of them.
typedef struct {
  int64_t row, drafter, used, accepted;
} Verified;

typedef struct {
  Shared s;
  int64_t submitted, num_admitted, steps_to_fold, lost, num_unseen;
  double counted_busy_seconds;
  // Of the running sequences, as last observed.
  int64_t place[SLOTS], lag[SLOTS], match[SLOTS];
  double context_sum, reading_seconds, profiled_plain_seconds, plain_seconds, rate;
  bool has_targets;
  int64_t admitted[SLOTS];
  Verified unseen[SLOTS];
  double hits[CHANCE_KNOTS], trials[CHANCE_KNOTS], new_hits[CHANCE_KNOTS], new_trials[CHANCE_KNOTS];
  Advice advice;
} Episode;

typedef struct {
  double due;
  bool is_hopeless, has_target;
} Urgency;

static inline State *sequence(const Episode *w, int index) { return w->s.states + w->s.running[index]; }

static inline double curve(const Curve *c, double tokens) {
  int64_t below = MIN((int64_t)tokens, c->last - 1);
  return c->seconds[below] + (tokens - below) * (c->seconds[below + 1] - c->seconds[below]);
}

// In place of the fitted cost model, the profile is scaled by the measured ratios.
static inline double target_ratio(const Episode *w) { return w->s.averages.verify_ratio; }
static inline double draft_ratio(const Episode *w) { return w->s.averages.draft_ratio; }
static inline double per_prompt_token(const Episode *w) {
  return w->s.target.per_prompt_token * target_ratio(w);
}
static inline double knee_of(const Episode *w) { return MAX(w->s.target.knee_tokens, LEAST_KNEE); }

static inline double catch_up_seconds(const Episode *w, int index) {
  double lag = w->lag[index];  // 0 without a main drafter
  return lag * (w->s.draft.per_prefill_token + w->s.draft.per_pair * (sequence(w, index)->context - lag / 2));
}

static inline double catch_up_price(const Episode *w, int index) {
  return w->rate * catch_up_seconds(w, index) * draft_ratio(w) /
         MIN(sequence(w, index)->tokens_left, PAYBACK_TOKENS);
}

static inline double chance(const double *chances, int64_t band, int64_t drafter, double signal) {
  const double *at = chances + band * BAND_KNOTS;
  if (drafter == LOOKUP) return at[COUNT(KNOTS) + (int)signal];
  int below = 0;
  for (int knot = 1; knot < COUNT(KNOTS) - 1; knot++) below += signal >= KNOTS[knot];
  return at[below] +
         (at[below + 1] - at[below]) * (signal - KNOTS[below]) / (KNOTS[below + 1] - KNOTS[below]);
}

static inline const double *signals_of(const Episode *w, int index, int64_t drafter) {
  return w->s.signals + (w->place[index] * NUM_DRAFTERS + drafter) * w->s.max_depth;
}

static inline Urgency urgency(const Episode *w, const State *state) {
  double per_token = per_prompt_token(w);
  bool has_target = state->slo_ttft < INFINITY && !state->generated;
  double due = state->arrival +
               (has_target ? state->slo_ttft : SLOWDOWN * per_token * (state->context - state->generated));
  return (Urgency){due, has_target && w->s.now + per_token * state->unread > due, has_target};
}

static inline bool is_lost(const Episode *w, const State *state) {
  return (state->deadline - w->s.now) * BEST_SPEEDUP < state->tokens_left * w->plain_seconds;
}

static int64_t default_budget(const Episode *w, int size) {
  int64_t budget = MAX(MAX((int64_t)w->s.target.knee_tokens, size), LEAST_BUDGET);
  return size ? budget : IDLE_BUDGETS * budget;
}

static void observe(Episode *w) {
  Shared *s = &w->s;
  w->context_sum = 0, w->has_targets = false;
  for (int i = 0; i < s->size; i++) {
    const State *state = sequence(w, i);
    const Hidden *hidden = s->hidden + s->running[i];
    w->place[i] = hidden->start + state->generated % hidden->period;
    w->lag[i] = s->has_draft ? state->context - 1 - hidden->drafter_read : 0;
    w->match[i] = s->matches[w->place[i] * NUM_DRAFTERS + LOOKUP];
    w->context_sum += state->context;
    w->has_targets |= MIN(state->slo_tpot, state->slo_ttft) < INFINITY;
  }
  for (int i = 0; i < s->num_waiting && !w->has_targets; i++)
    w->has_targets = urgency(w, s->states + s->waiting[i]).has_target;
  s->kv_use = MIN(1, w->context_sum / s->shown_capacity);
  w->reading_seconds = s->size * s->target.per_sequence + s->target.per_context * w->context_sum;
  w->profiled_plain_seconds = curve(&s->target, s->size) + w->reading_seconds;
  w->plain_seconds = w->profiled_plain_seconds * s->averages.verify_ratio;
  w->rate = s->size * (s->averages.tokens_per_sequence / s->averages.stretch) / w->plain_seconds;
}
