// What an agent sees: engine/control/features.py, which has the meanings.

static inline float bounded(float value) { return MIN(MAX(value, -FEATURE_BOUND), FEATURE_BOUND); }

static inline double rate_of(const State *state, int drafter, int hits, int trials, double prior_trials) {
  const double *history = state->history[drafter], usual = USUAL_RATES[drafter];
  return 5 * ((history[hits] + prior_trials * usual) / (history[trials] + prior_trials) - usual);
}

static int bin_of(const double *edges, int count, double value) {
  int bin = 0;
  for (int at = 0; at < count; at++) bin += edges[at] < value;
  return bin;
}

static double widened(const Episode *w, int factor) {
  return log((curve(&w->s.target, factor * w->s.size) + w->reading_seconds) / w->profiled_plain_seconds);
}

static void show_sequences(const Episode *w, float *batch) {
  const Shared *s = &w->s;
  const Advice *a = &w->advice;
  int64_t longest = 0;
  for (int i = 0; i < s->size; i++) longest = MAX(longest, sequence(w, i)->tokens_left);
  for (int i = 0; i < s->size; i++) {
    const State *state = sequence(w, i);
    float *f = s->sequence_features + i * SEQUENCE_COUNT;
    f[SEQUENCE_MODEL_RECENT_RATE] = rate_of(state, MAIN, HISTORY_RECENT_HITS, HISTORY_RECENT_TRIALS, 2);
    f[SEQUENCE_MODEL_RATE] = rate_of(state, MAIN, HISTORY_HITS, HISTORY_TRIALS, 6);
    f[SEQUENCE_MODEL_LAST_WAS_WHOLE] = 2 * state->history[MAIN][HISTORY_LAST_WAS_WHOLE] - 1;
    f[SEQUENCE_LOOKUP_RATE] = rate_of(state, LOOKUP, HISTORY_HITS, HISTORY_TRIALS, 6);
    f[SEQUENCE_LOOKUP_CHANCE] = 4 * chance(s->recorded_chances, state->band, LOOKUP, w->match[i]) - 1;
    f[SEQUENCE_TARGET_CONFIDENCE] = 2 * state->target_confidence - 1;
    f[SEQUENCE_DRAFT_CONFIDENCE] = 2 * state->draft_confidence - 1;
    f[SEQUENCE_CONTEXT] = 0.7 * (logf(1 + state->context) - 5);
    f[SEQUENCE_TOKENS_LEFT] = 0.7 * (logf(1 + state->tokens_left) - 4);
    f[SEQUENCE_SHARE_OF_LONGEST] = 2.0 * state->tokens_left / longest - 1;
    f[SEQUENCE_CATCH_UP_PRICE] = logf(1 + 10 * catch_up_price(w, i));
    f[SEQUENCE_TIGHTNESS] = 2 / MAX(a->leeway[i], 0.5);
    f[SEQUENCE_IS_LOST] = a->is_lost[i];
    f[SEQUENCE_RULE_USES_MODEL] = 2 * a->uses_main[i] - 1;
    batch[BATCH_MEAN_MODEL_RATE] += f[SEQUENCE_MODEL_RATE] / s->size;
    batch[BATCH_MEAN_LOOKUP_CHANCE] += f[SEQUENCE_LOOKUP_CHANCE] / s->size;
    batch[BATCH_SHARE_LOST] += 2.0 * a->is_lost[i] / s->size;
    int histogram = state->tokens_left < ENDING_TOKENS ? BATCH_ENDING_BY_LEEWAY_0 : BATCH_RUNNING_BY_LEEWAY_0;
    batch[histogram + bin_of(LEEWAY_EDGES, COUNT(LEEWAY_EDGES), a->leeway[i])] += a->is_lost[i] ? 0 : 0.5;
    for (int at = 0; at < SEQUENCE_COUNT; at++) f[at] = bounded(f[at]);
    s->mask[i] = 1;
  }
}

static void show_waiting(const Episode *w, float *batch) {
  const Shared *s = &w->s;
  double hopeful = 0, hopeless = 0, longest = 0, with_targets = 0, knee = knee_of(w);
  for (int i = 0; i < s->num_waiting; i++) {
    const State *state = s->states + s->waiting[i];
    Urgency u = urgency(w, state);
    if (u.is_hopeless) hopeless += state->unread;
    else hopeful += state->unread, longest = MAX(longest, state->unread);
    if (u.is_hopeless || !u.has_target) continue;
    double needed = (1 + (with_targets += state->unread)) * per_prompt_token(w);
    batch[BATCH_WAITING_BY_URGENCY_0 +
          bin_of(URGENCY_EDGES, COUNT(URGENCY_EDGES), (u.due - s->now) / needed)]++;
  }
  batch[BATCH_HOPEFUL_PREFILL] = log1p(hopeful / knee) / 2;
  batch[BATCH_HOPELESS_PREFILL] = log1p(hopeless / knee) / 3;
  batch[BATCH_LONGEST_PREFILL] = log1p(longest / knee) / 2;
}

static void show(Episode *w) {
  const Shared *s = &w->s;
  float *f = memset(s->batch_features, 0, BATCH_COUNT * sizeof(float));
  for (int i = s->size; i < s->slots && s->mask[i]; i++)
    s->mask[i] = 0, memset(s->sequence_features + i * SEQUENCE_COUNT, 0, SEQUENCE_COUNT * sizeof(float));
  if (!s->size) return;
  advise(w, &s->constants, -1, -1, &w->advice);
  show_sequences(w, f), show_waiting(w, f);
  f[BATCH_BATCH_SIZE] = log2(s->size) / 2 - 1;
  f[BATCH_QUEUE_LENGTH] = log1p(s->num_waiting) / 3;
  f[BATCH_KV_USE] = s->kv_use;
  f[BATCH_VERIFY_LATENCY] = log1p(1e3 * s->averages.last_verify_seconds) / 4 - 1;
  f[BATCH_DRAFT_LATENCY] = log1p(1e3 * s->averages.last_draft_seconds) / 4 - 1;
  f[BATCH_VERIFY_DRIFT] = log(s->averages.verify_ratio) / 2;
  f[BATCH_DRAFT_DRIFT] = log(s->averages.draft_ratio) / 2;
  f[BATCH_SPEEDUP] = 2 * log(s->averages.tokens_per_sequence / s->averages.stretch);
  f[BATCH_HIT_RATE] = 5 * (s->averages.hit_rate - USUAL_RATES[MAIN]);
  f[BATCH_DRAFT_ROUND_COST] =
      log(0.01 + (s->has_draft ? curve(&s->draft, s->size) * s->averages.draft_ratio / w->plain_seconds : 0)) +
      2.5;
  f[BATCH_COST_OF_DOUBLING] = 3 * widened(w, 2) - 1;
  f[BATCH_COST_OF_QUADRUPLING] = 2 * widened(w, 4) - 1.5;
  f[BATCH_RULE_BUDGET] = log1p(w->advice.budget / knee_of(w));
  f[BATCH_RULE_ROUNDS] = w->advice.rounds / 2.0 - 1;
  f[BATCH_RULE_FLOOR] = 4 * w->advice.floor - 1;
  for (int at = 0; at < BATCH_COUNT; at++)
    f[at] = bounded(at < BATCH_RUNNING_BY_LEEWAY_0 ? f[at] : logf(1 + f[at]));
}
