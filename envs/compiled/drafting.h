// How `auto` drafts: engine/control/drafting.py.

typedef double Grid[DEPTH_LIMIT + 1][NUM_CUTOFFS];  // by rounds and cutoff
typedef struct {
  Grid verified, accepted, own_seconds, shared_seconds;
  double floors[NUM_CUTOFFS];
} Chain;

static void main_chain(const Episode *w, const Constants *k, double price, Chain *chain) {
  const Shared *s = &w->s;
  memset(chain, 0, sizeof *chain);
  if (!s->has_draft) return;
  double ratio = draft_ratio(w), hit_rate = s->averages.hit_rate, later = hit_rate + k->streak * (1 - hit_rate);
  double reading = (s->draft.per_sequence + s->draft.per_context * w->context_sum / s->size) * ratio;
  for (int c = 0; c < NUM_CUTOFFS; c++) {
    bool stops = s->traits.sees_logits && c;
    double cutoff = CUTOFFS[c],
           break_even = cutoff + !s->draft.block * price * (curve(&s->draft, s->size) * ratio / s->size + reading);
    double floor = chain->floors[c] = stops ? fmin(k->floor_scale * break_even, HIGHEST_FLOOR) : 0;
    double mean = hit_rate, below_floor = 0, log_cutoff = log(cutoff), log_floor = log(floor);
    for (int d = 0; d < s->max_depth; d++, mean *= later) {
      double drafted = 1 - below_floor, verified = mean >= cutoff, accepted = mean * verified, runs = 1;
      if (stops) {
        double shape = mean / (1 - mean), below_cutoff = exp(shape * log_cutoff);
        verified = MIN(1 - below_cutoff, drafted),
        accepted = mean * (1 - MAX(below_cutoff * cutoff, below_floor * floor));
        runs = 1 - __builtin_powi(below_floor, s->size), below_floor = exp(shape * log_floor);
      }
      double shared = runs * s->draft.seconds[1] * ratio;
      double whole = runs * curve(&s->draft, MAX(s->size * drafted / MAX(runs, 1e-12), 1)) * ratio;
      if (d ? s->draft.block : s->traits.drafts_ahead) shared = whole = drafted = 0;
      if (s->draft.block && d >= s->draft.block) verified = accepted = 0;
      chain->verified[d + 1][c] = chain->verified[d][c] + verified,
                          chain->accepted[d + 1][c] = chain->accepted[d][c] + accepted;
      chain->own_seconds[d + 1][c] =
          chain->own_seconds[d][c] + (whole - shared) / s->size + drafted * reading;
      chain->shared_seconds[d + 1][c] = chain->shared_seconds[d][c] + shared;
    }
  }
}

static int first_best(const double *surplus, int count) {
  double best = -INFINITY;
  for (int at = 0; at < count; at++) best = MAX(best, surplus[at]);
  for (int at = 0; at < count; at++)
    if (surplus[at] >= best - 1e-6) return at;
  return 0;
}

static void choose_drafts(const Episode *w, const Constants *k, double worth, int64_t prompt_tokens,
                          int64_t rounds, Advice *a) {
  const Shared *s = &w->s;
  int size = s->size, most_rounds = s->has_draft ? s->max_depth : 0;
  double price = w->rate / worth, share = k->catch_up_margin * fmax(2, s->averages.tokens_per_sequence) / worth;
  bool sees_logits = s->traits.sees_logits, is_charged = s->traits.ragged_charge && size > 1;
  Chain main;
  main_chain(w, k, price, &main);

  // The main drafter is used where its edge is above a sequence's bar.
  double looked_up[size][NUM_CUTOFFS], lookup_gain[size][NUM_CUTOFFS], bar[size][NUM_CUTOFFS], owed[size];
  for (int i = 0; i < size; i++) {
    const State *state = sequence(w, i);
    bool is_in_use = s->has_draft && w->lag[i] <= LAG_IN_USE;
    int limit = w->match[i] && (sees_logits || !s->has_draft) ? MIN(s->max_depth, state->tokens_left - 1) : 0;
    double survival = 1, skipping = is_in_use * price * s->draft.per_prefill_token * draft_ratio(w);
    owed[i] = is_in_use ? 0 : share * catch_up_price(w, i);
    for (int c = 0; c < NUM_CUTOFFS; c++) looked_up[i][c] = lookup_gain[i][c] = 0;
    for (int d = 0; d < limit; d++) {
      survival *= chance(s->chances, state->band, LOOKUP, MIN(w->match[i] + d, MAX_MATCH));
      for (int c = 1; c < NUM_CUTOFFS && survival >= CUTOFFS[c]; c++)
        looked_up[i][c]++, lookup_gain[i][c] += survival;
    }
    for (int c = 0; c < NUM_CUTOFFS; c++) {
      lookup_gain[i][c] -= skipping * (1 + lookup_gain[i][c]);
      bar[i][c] = c && sees_logits ? lookup_gain[i][c] - CUTOFFS[c] * looked_up[i][c] + owed[i] : -INFINITY;
      if (sees_logits && state->tokens_left < 2) bar[i][c] = INFINITY;
    }
  }

  Grid surplus, edge;
  double best_by_rounds[DEPTH_LIMIT + 1];
  for (int r = 0; r <= most_rounds; r++) {
    double users[NUM_CUTOFFS] = {0}, gain[NUM_CUTOFFS] = {0}, tokens[NUM_CUTOFFS] = {0},
           main_gain[NUM_CUTOFFS];
    for (int c = 0; c < NUM_CUTOFFS; c++) {
      main_gain[c] = main.accepted[r][c] - price * main.own_seconds[r][c];
      edge[r][c] = r ? main_gain[c] - CUTOFFS[c] * main.verified[r][c] : -INFINITY;
    }
    for (int i = 0; i < size; i++)
      for (int c = 0; c < NUM_CUTOFFS; c++) {
        double uses = edge[r][c] > bar[i][c];
        users[c] += uses, gain[c] += (1 - uses) * lookup_gain[i][c] - uses * owed[i],
            tokens[c] += (1 - uses) * looked_up[i][c];
      }
    best_by_rounds[r] = -INFINITY;
    for (int c = 0; c < NUM_CUTOFFS; c++) {
      double count = tokens[c] + users[c] * main.verified[r][c];
      double seconds = (curve(&s->target, size + prompt_tokens + count) +
                        count * s->target.per_pair * w->context_sum / size) *
                       target_ratio(w);
      seconds += main.shared_seconds[r][c] * (users[c] > 0);
      if (is_charged && c)
        seconds +=
            s->traits.ragged_charge * (seconds + w->reading_seconds + main.own_seconds[r][c] * users[c]);
      surplus[r][c] = c || is_charged ? gain[c] + users[c] * main_gain[c] - price * seconds : -INFINITY;
      best_by_rounds[r] = MAX(best_by_rounds[r], surplus[r][c]);
    }
  }
  if (rounds < 0 || !s->has_draft) rounds = first_best(best_by_rounds, most_rounds + 1);
  int column = first_best(surplus[rounds], NUM_CUTOFFS);

  a->rounds = rounds, a->floor = main.floors[column], a->is_uniform = !column;
  for (int i = 0; i < size; i++) {
    a->uses_main[i] = edge[rounds][column] > bar[i][column];
    a->main_depths[i] = rounds,
    a->lookup_depths[i] = column && sees_logits ? s->max_depth : looked_up[i][column];
    if (!column || sees_logits) continue;
    const double *history = sequence(w, i)->history[MAIN];
    double own = (history[HISTORY_HITS] + OWN_RATE_TRIALS * s->averages.hit_rate) /
                 (history[HISTORY_TRIALS] + OWN_RATE_TRIALS);
    a->main_depths[i] = 0;
    for (double survival = own; a->main_depths[i] < rounds && survival >= CUTOFFS[column];
         survival *= own + k->streak * (1 - own))
      a->main_depths[i]++;
  }
}
