// From an observation to a plan: engine/control/slack.py, rules.py and actions.py.

typedef struct {
  double due;
  int64_t unread, row;
} Hopeful;

static int by_due(const void *left, const void *right) {
  const Hopeful *a = left, *b = right;
  return a->due != b->due ? (a->due < b->due ? -1 : 1) : a->row < b->row ? -1 : 1;
}

static int64_t slack_budget(const Episode *w, const Constants *k, const Advice *a) {
  const Shared *s = &w->s;
  if (!s->num_waiting || !w->has_targets) return default_budget(w, s->size);
  double knee = knee_of(w), most = k->most_knees * knee, tightest = INFINITY, unread = 0;
  Hopeful *queue = malloc(s->num_waiting * sizeof *queue);
  int count = 0;
  bool all_hopeless = true, is_rushed = false;
  for (int i = 0; i < s->num_waiting; i++) {
    const State *state = s->states + s->waiting[i];
    Urgency u = urgency(w, state);
    all_hopeless &= u.is_hopeless;
    if (u.has_target && !u.is_hopeless && state->unread <= k->rush_knees * knee)
      queue[count++] = (Hopeful){u.due, state->unread, i};
  }
  qsort(queue, count, sizeof *queue, by_due);
  for (int i = 0; i < count; i++)
    is_rushed |=
        queue[i].due - s->now - k->queue_stretch * ((unread += queue[i].unread) * per_prompt_token(w)) <
        k->rush_steps * w->plain_seconds;
  free(queue);
  if (is_rushed) return most;
  for (int i = 0; i < s->size; i++) {
    if (a->is_lost[i] || !(a->leeway[i] > k->shield_from)) continue;
    double needed = fmin(sequence(w, i)->tokens_left, k->horizon) * (s->size / w->rate);
    tightest =
        fmin(tightest, (a->leeway[i] - 1) * needed / pow(fmax(needed / w->plain_seconds, 1), k->patience));
  }
  double bearable = fmax(k->spend * tightest / per_prompt_token(w), k->least_knees * knee);
  return fmin(most, bearable * (all_hopeless ? k->hopeless_share : 1));
}

// A `budget` or `rounds` that is not negative overrules the rule's.
static void advise(const Episode *w, const Constants *k, int64_t budget, int64_t rounds, Advice *a) {
  const Shared *s = &w->s;
  int64_t queued = 0;
  for (int i = 0; i < s->num_waiting && s->size < s->concurrency; i++)
    queued += s->states[s->waiting[i]].unread;
  double worth = 0, factor = queued && w->has_targets ? k->queued_worth : 1;
  for (int i = 0; i < s->size; i++) {
    const State *state = sequence(w, i);
    double tokens = MIN(state->tokens_left, k->horizon), spent = s->now - MIN(state->first_token_at, s->now);
    a->leeway[i] =
        (state->slo_tpot * MAX(state->generated + tokens - 1, 1) - spent) / (tokens * (s->size / w->rate));
    a->is_lost[i] = is_lost(w, state);
    worth += a->worths[i] = k->token_worth *
                            (a->is_lost[i]                     ? k->lost_worth
                             : a->leeway[i] < k->pressed_below ? k->pressed_worth
                                                               : 1) *
                            factor;
  }
  a->budget = budget < 0 ? slack_budget(w, k, a) : budget, a->length_penalty = k->length_penalty;
  choose_drafts(w, k, worth / s->size, MIN(a->budget, queued), rounds, a);
}

static void plan_advice(const Episode *w, const Advice *a, const bool *uses_main, Plan *plan) {
  double worth = 0;
  for (int i = 0; i < w->s.size; i++) worth += a->worths[i];
  for (int i = 0; i < w->s.size; i++) {
    plan->depths[i] = uses_main[i] ? a->main_depths[i] : a->lookup_depths[i],
    plan->drafters[i] = uses_main[i] ? MAIN : LOOKUP;
    plan->floors[i] = fmin(a->floor * (worth / w->s.size) / a->worths[i], 1) * uses_main[i],
    plan->worths[i] = a->worths[i];
  }
  plan->trims = w->s.traits.sees_logits && !a->is_uniform, plan->min_confidence = 0,
  plan->length_penalty = a->length_penalty;
  plan->prefill_budget = a->budget, plan->max_rounds = w->s.has_draft ? a->rounds : -1;
}

static void plan_action(const Episode *w, const int64_t *action, Plan *plan) {
  const Shared *s = &w->s;
  const int64_t *depths = action + PART_COUNT, *drafters = depths + s->slots;
  int64_t budget = action[PART_BUDGET] < COUNT(BUDGET_KNEES)
                       ? (int64_t)(BUDGET_KNEES[action[PART_BUDGET]] * knee_of(w))
                       : -1;
  int64_t rounds = action[PART_ROUNDS] <= s->max_depth ? action[PART_ROUNDS] : -1;
  Constants k = s->constants;
  k.token_worth *= TOKEN_WORTH_FACTORS[action[PART_TOKEN_WORTH]],
      k.pressed_worth *= PRESSED_WORTH_FACTORS[action[PART_PRESSED_WORTH]];
  k.floor_scale *= FLOOR_SCALE_FACTORS[action[PART_FLOOR_SCALE]],
      k.length_penalty *= LENGTH_PENALTY_FACTORS[action[PART_LENGTH_PENALTY]];
  Advice overruled;
  const Advice *a = &w->advice;
  if (budget >= 0 || rounds >= 0 || memcmp(&k, &s->constants, sizeof k))
    advise(w, &k, budget, rounds, &overruled), a = &overruled;
  bool uses_main[SLOTS];
  for (int i = 0; i < s->size; i++) {
    uses_main[i] = a->uses_main[i] || (s->has_draft && depths[i] <= s->max_depth && !w->match[i]);
    if (s->has_draft)
      uses_main[i] =
          !s->traits.sees_logits || (drafters[i] < NUM_DRAFTERS ? drafters[i] == MAIN : uses_main[i]);
  }
  plan_advice(w, a, uses_main, plan);
  for (int i = 0; i < s->size; i++) {
    if (depths[i] > s->max_depth) continue;
    plan->depths[i] = depths[i], plan->floors[i] = 0, plan->worths[i] = UNTRIMMED;
    if (uses_main[i] && rounds < 0) plan->max_rounds = MAX(plan->max_rounds, depths[i]);
  }
}

static void plan_setting(const Episode *w, const Setting *setting, Plan *plan) {
  const Shared *s = &w->s;
  double depth = setting->depth, mean = 0, decoding = s->size;
  if (!isnan(setting->ema_lead)) {
    for (int i = 0; i < s->size; i++)
      mean += sequence(w, i)->history[s->has_draft ? MAIN : LOOKUP][HISTORY_MEAN_ACCEPTED];
    depth = fmin(depth, fmax(1, nearbyint(mean / s->size) + setting->ema_lead));
  }
  for (int i = 0; i < s->size; i++) {
    double main = depth, lookup = setting->lookup_depth;
    bool uses_lookup = setting->lookup_from && w->match[i] >= setting->lookup_from;
    uses_lookup |=
        setting->catch_up_limit && w->lag[i] > LAG_IN_USE && catch_up_price(w, i) > setting->catch_up_limit;
    if (setting->is_oracle) {
      const int64_t *runs = s->runs + w->place[i] * NUM_DRAFTERS;
      main = fmin(main, runs[MAIN]), lookup = fmin(lookup, runs[LOOKUP]),
      uses_lookup = lookup >= main || !s->has_draft;
    }
    decoding += plan->depths[i] = uses_lookup ? lookup : main;
    plan->drafters[i] = uses_lookup ? LOOKUP : MAIN, plan->floors[i] = setting->floor, plan->worths[i] = 1;
  }
  plan->trims = setting->trim, plan->min_confidence = setting->min_confidence;
  plan->max_rounds = s->traits.drafts_ahead ? fmax(setting->depth, setting->lookup_depth) : -1;
  plan->prefill_budget = setting->step_tokens ? fmax(0, setting->step_tokens - decoding) : -1;
  plan->length_penalty = setting->step_tokens ? -1 : 0;
}
