// What a step leaves for the next observation: engine/control/monitor.py, ledger.py and chances.py.

typedef struct {
  int size;
  int64_t drafters[SLOTS], drafted[SLOTS], used[SLOTS], accepted[SLOTS], delivered[SLOTS];
  bool has_signals;
  double first_chance[SLOTS], promised[SLOTS];  // by the signals: of the first token, and over those verified
  double draft_seconds, pass_seconds, verify_seconds, decode_seconds;
  double profiled_draft_seconds, profiled_catch_up_seconds, profiled_pass_seconds;
} Record;

static void add_draft(State *state, Verified v) {
  double trials = MIN(v.used, v.accepted + 1), *history = state->history[v.drafter];
  double news[HISTORY_COUNT] = {[HISTORY_RECENT_HITS] = v.accepted,
                                [HISTORY_RECENT_TRIALS] = trials,
                                [HISTORY_HITS] = v.accepted,
                                [HISTORY_TRIALS] = trials,
                                [HISTORY_LAST_ACCEPTED] = v.accepted,
                                [HISTORY_LAST_WAS_WHOLE] = v.accepted == v.used,
                                [HISTORY_MEAN_ACCEPTED] = 0.2 * v.accepted};
  for (int field = 0; field < HISTORY_COUNT; field++)
    history[field] = history[field] * HISTORY_KEPT[field] + news[field];
}

static void follow_sequences(Episode *w, const Record *r) {
  Shared *s = &w->s;
  for (int i = 0; i < w->num_unseen; i++) add_draft(s->states + w->unseen[i].row, w->unseen[i]);
  w->num_unseen = 0;
  for (int i = 0; i < r->size; i++) {
    State *state = sequence(w, i);
    const Hidden *hidden = s->hidden + s->running[i];
    if (!state->generated) {
      bool is_late = s->now - state->arrival > state->slo_ttft;
      state->first_token_at = s->now;
      state->deadline = is_late ? -INFINITY : s->now + state->slo_tpot * fmax(state->tokens_left - 1, 1e-9);
    }
    state->generated += r->delivered[i], state->context += r->delivered[i],
        state->tokens_left -= r->delivered[i];
    if (s->traits.sees_logits)
      state->target_confidence =
          s->target_confidence[hidden->start + (state->generated - 1) % hidden->period];
    if (r->has_signals && r->drafters[i] == MAIN && r->drafted[i])
      state->draft_confidence = signals_of(w, i, MAIN)[MIN(r->delivered[i], r->drafted[i]) - 1];
    Verified verified = {s->running[i], r->drafters[i], r->used[i], r->accepted[i]};
    if (r->used[i] && s->traits.feedback_delay) w->unseen[w->num_unseen++] = verified;
    else if (r->used[i]) add_draft(state, verified);
  }
}

static double follow(double average, double ratio) {
  return average * sqrt(sqrt(fmin(fmax(ratio / average, 0.25), 4)));
}

static double hit_rate_after(const Episode *w, const Record *r) {
  double rate = w->s.averages.hit_rate, sum = 0;
  int count = 0;
  for (int i = 0; i < r->size; i++)
    if (r->drafters[i] == MAIN && (r->has_signals ? r->drafted[i] : r->used[i]))
      count++, sum += r->has_signals ? r->first_chance[i] : r->accepted[i] > 0;
  if (!count) return rate + HIT_RECOVERY * fmax(0, w->s.recorded_hit_rate - rate);
  rate += (1 - pow(1 - HIT_WEIGHT, count)) * (sum / count - rate);
  return fmin(fmax(rate, HIT_RANGE[0]), HIT_RANGE[1]);
}

static void follow_pace(Episode *w, const Record *r, int64_t tokens) {
  MovingAverages *averages = &w->s.averages;
  double seconds = r->decode_seconds;
  if (r->draft_seconds) {
    double ratio = r->draft_seconds / r->profiled_draft_seconds;
    averages->draft_ratio = follow(averages->draft_ratio, ratio);
    seconds -= ratio * r->profiled_catch_up_seconds;
  } else {
    averages->draft_ratio *= pow(averages->verify_ratio / averages->draft_ratio, 0.01);
  }
  averages->verify_ratio = follow(averages->verify_ratio, r->pass_seconds / r->profiled_pass_seconds);
  double stretch = fmin(seconds / (w->profiled_plain_seconds * averages->verify_ratio), 4 * averages->stretch);
  averages->last_verify_seconds = r->verify_seconds, averages->last_draft_seconds = r->draft_seconds;
  averages->tokens_per_sequence += PACE_WEIGHT * ((double)tokens / r->size - averages->tokens_per_sequence);
  averages->stretch += PACE_WEIGHT * (stretch - averages->stretch);
  averages->hit_rate = hit_rate_after(w, r);
}

static void fit_chances(Episode *w, const Record *r) {
  for (int i = 0; i < r->size; i++) {
    const double *signals = signals_of(w, i, r->drafters[i]);
    for (int d = 0; d < MIN(r->used[i], r->delivered[i]); d++) {
      int knot = sequence(w, i)->band * BAND_KNOTS;
      if (r->drafters[i] == LOOKUP) knot += COUNT(KNOTS) + (int)signals[d];
      else
        for (int k = 1; k < COUNT(KNOTS); k++) knot += signals[d] > (KNOTS[k - 1] + KNOTS[k]) / 2;
      w->new_trials[knot]++, w->new_hits[knot] += d < r->accepted[i];
    }
  }
  if (++w->steps_to_fold % FOLD_STEPS) return;
  for (int k = 0; k < CHANCE_KNOTS; k++) {
    double kept = MIN(FADE, REMEMBERED_TRIALS / (w->trials[k] + 1));
    w->hits[k] = kept * w->hits[k] + w->new_hits[k], w->trials[k] = kept * w->trials[k] + w->new_trials[k];
    w->s.chances[k] = (w->hits[k] + PRIOR_TRIALS * w->s.recorded_chances[k]) / (w->trials[k] + PRIOR_TRIALS);
    w->new_hits[k] = w->new_trials[k] = 0;
  }
}
