// One step: envs/twin.py, with the trim of engine/control/plan.py.

typedef struct {
  double gain;
  int owner;
} Offer;

static void sift_down(Offer *heap, int count, int at) {
  Offer moved = heap[at];
  for (int child; (child = 2 * at + 1) < count; at = child) {
    child += child + 1 < count && heap[child + 1].gain > heap[child].gain;
    if (heap[child].gain <= moved.gain) break;
    heap[at] = heap[child];
  }
  heap[at] = moved;
}

// `survival` is [size, max_depth]. The heap holds each sequence's next token, since gains fall along a draft.
static void trim(const Episode *w, const Plan *plan, const double *survival, int64_t prompt_tokens, Record *r) {
  int size = r->size, depth = w->s.max_depth, count = 0, taken = 0, kept = 0, order[size * depth], next[size];
  double price = w->rate * target_ratio(w), base = curve(&w->s.target, size + prompt_tokens), sum = 0,
         best = 0;
  Offer heap[size];
#define GAIN(i, d)                                                                                          \
  (survival[(i) * depth + (d)] * plan->worths[i] - price * w->s.target.per_pair * sequence(w, i)->context - \
   1e-9 * ((i) * depth + (d) + 1))
  for (int i = 0; i < size; i++) {
    next[i] = r->used[i] = 0;
    if (r->drafted[i]) heap[count++] = (Offer){GAIN(i, 0), i};
  }
  for (int at = count / 2 - 1; at >= 0; at--) sift_down(heap, count, at);
  while (count && heap[0].gain > 0) {
    int i = order[taken++] = heap[0].owner;
    double surplus =
        (sum += heap[0].gain) - price * (curve(&w->s.target, size + prompt_tokens + taken) - base);
    if (surplus > best) best = surplus, kept = taken;
    heap[0] = ++next[i] < r->drafted[i] ? (Offer){GAIN(i, next[i]), i} : heap[--count];
    sift_down(heap, count, 0);
  }
  for (int at = 0; at < kept; at++) r->used[order[at]]++;
}

// Sets the drafters, and the tokens drafted and verified.
static void draft(const Episode *w, const Plan *plan, int64_t prompt_tokens, Record *r) {
  const Shared *s = &w->s;
  int depth = s->max_depth, rounds = plan->max_rounds < 0 ? depth : MIN(plan->max_rounds, depth);
  double survival[r->size * depth];
  bool is_any = false;
  for (int i = 0; i < r->size; i++) {
    const State *state = sequence(w, i);
    bool is_main = (r->drafters[i] = s->has_draft ? plan->drafters[i] : LOOKUP) == MAIN;
    int64_t room = is_main || s->traits.drafts_ahead ? rounds : depth;
    if (is_main && s->draft.block) room = MIN(room, (int64_t)s->draft.block);
    int limit =
            !is_main && !w->match[i] ? 0 : MAX(MIN(MIN(plan->depths[i], room), state->tokens_left - 1), 0),
        d = 0;
    if (s->traits.drafts_ahead) {
      r->used[i] = limit, r->drafted[i] = is_main ? MAX(rounds - 1, 0) : limit;
      continue;
    }
    const double *signals = signals_of(w, i, r->drafters[i]);
    for (double so_far = 1; d < limit;) {
      survival[i * depth + d] = so_far *= chance(s->chances, state->band, r->drafters[i], signals[d]);
      if (!is_main && so_far < plan->floors[i]) break;
      bool is_doubtful = so_far < plan->floors[i] || signals[d] < plan->min_confidence;
      if (d++, is_main && is_doubtful) break;
    }
    r->used[i] = r->drafted[i] = d, r->first_chance[i] = d ? survival[i * depth] : 0, is_any |= d > 0;
  }
  if (is_any && plan->trims) trim(w, plan, survival, prompt_tokens, r);
  if ((r->has_signals = is_any && s->traits.sees_logits))
    for (int i = 0; i < r->size; i++) {
      r->promised[i] = 0;
      for (int d = 0; d < r->used[i]; d++) r->promised[i] += survival[i * depth + d];
    }
}

static double uniform(Episode *w) {  // SplitMix64
  uint64_t z = w->s.seed = (uint64_t)w->s.seed + 0x9e3779b97f4a7c15;
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9, z = (z ^ z >> 27) * 0x94d049bb133111eb;
  return ((z ^ z >> 31) >> 11) * 0x1p-53 + 0x1p-54;
}

static double jitter(Episode *w) {
  if (!w->s.drift.jitter) return 1;
  double radius = sqrt(-2 * log(uniform(w)));
  return exp(w->s.drift.jitter * radius * cos(2 * M_PI * uniform(w)));
}

static double prefill_extras(const Curve *target, const Chunks *chunks) {
  return target->per_sequence * chunks->chunks + target->per_context * chunks->context +
         target->per_pair * chunks->pairs;
}

// A step with nothing to decode. Returns whether there was a prompt to read.
static bool read_prompts(Episode *w, int64_t budget, double length_penalty) {
  Chunks chunks;
  schedule(w, budget, length_penalty, &chunks);
  if (!chunks.count) return false;
  w->s.now += (curve(&w->s.target, chunks.tokens) + prefill_extras(&w->s.target, &chunks)) *
              w->s.drift.target * jitter(w);
  commit_chunks(w, &chunks);
  return true;
}

static void retire_finished(Episode *w) {
  Shared *s = &w->s;
  for (int i = s->size - 1; i >= 0; i--) {
    int64_t row = s->running[i];
    const State *state = s->states + row;
    if (state->generated < s->hidden[row].length) continue;
    double tpot = (s->now - state->first_token_at) / MAX(state->generated - 1, 1);
    s->totals.met += state->first_token_at - state->arrival <= state->slo_ttft && tpot <= state->slo_tpot;
    s->totals.finished++, s->tally.finished++;
    remove_row(s->running, &s->size, row), remove_row(w->admitted, &w->num_admitted, row);
  }
}

static void step(Episode *w, const Plan *plan) {
  Shared *s = &w->s;
  Chunks chunks;
  Record r;
  int size = r.size = s->size, in_round[DEPTH_LIMIT] = {0};
  schedule(w, plan->prefill_budget < 0 ? default_budget(w, size) : plan->prefill_budget, plan->length_penalty,
           &chunks);
  draft(w, plan, chunks.tokens, &r);
  double noise = jitter(w);

  int64_t tokens = 0, verified = 0, deepest = 0, draft_tokens = 0;
  double pairs = 0, drafting = 0, catching_up = 0;
  for (int i = 0; i < size; i++) {
    const State *state = sequence(w, i);
    Hidden *hidden = s->hidden + s->running[i];
    int64_t hits = MIN(r.used[i], s->runs[w->place[i] * NUM_DRAFTERS + r.drafters[i]]);
    tokens += r.delivered[i] = MIN(hits + 1, hidden->length - state->generated);
    r.accepted[i] = MIN(hits, r.delivered[i]);
    verified += r.used[i], pairs += r.used[i] * state->context, deepest = MAX(deepest, r.used[i]);
    if (r.drafters[i] != MAIN || !r.drafted[i]) continue;
    int passes = s->draft.block ? 1 : r.drafted[i];
    for (int d = 0; d < passes; d++) in_round[d]++;
    double own = catch_up_seconds(w, i), *first = s->first_catch_up + s->running[i];
    if (!*first) *first = own * s->drift.draft * noise;
    drafting += passes * (s->draft.per_sequence + s->draft.per_context * state->context);
    catching_up += own, draft_tokens += passes + w->lag[i];
    hidden->drafter_read = state->context - 1 + (s->draft.rereads ? 0 : MIN(r.drafted[i], r.delivered[i]));
  }
  for (int d = 0; d < DEPTH_LIMIT && in_round[d]; d++) drafting += curve(&s->draft, in_round[d]);
  bool is_ragged = false;
  for (int i = 0; i < size; i++) is_ragged |= r.used[i] < MIN(deepest, sequence(w, i)->tokens_left - 1);

  double attention = w->reading_seconds + s->target.per_pair * pairs;
  r.profiled_catch_up_seconds = catching_up, r.profiled_draft_seconds = drafting + catching_up;
  r.profiled_pass_seconds =
      curve(&s->target, size + verified + chunks.tokens) + attention + prefill_extras(&s->target, &chunks);
  r.draft_seconds = r.profiled_draft_seconds * s->drift.draft * noise;
  r.pass_seconds = r.profiled_pass_seconds * s->drift.target * noise;
  r.verify_seconds = (curve(&s->target, size + verified) + attention) * s->drift.target * noise;
  double charge = is_ragged * s->traits.ragged_charge * (r.draft_seconds + r.pass_seconds);
  r.decode_seconds = r.draft_seconds + r.verify_seconds + charge;
  s->now += r.draft_seconds + r.pass_seconds + charge;

  double flops = s->target.flops_per_token * (size + verified) + s->draft.flops_per_token * draft_tokens;
  s->tally = (Tally){.batch_size = size,
                     .tokens = tokens,
                     .step_seconds = r.decode_seconds,
                     .draft_seconds = r.draft_seconds,
                     .verify_seconds = r.verify_seconds,
                     .flops = flops,
                     .wasted_flops = flops - s->target.flops_per_token * tokens};
  for (int i = 0; i < s->slots; i++)
    s->luck[i] = i < size && r.has_signals ? r.accepted[i] - r.promised[i] : 0;
  s->totals.tokens += tokens, s->totals.decode_seconds += r.decode_seconds, s->totals.wall_seconds = s->now;
  const int64_t *by_slot[] = {r.used, r.accepted, r.delivered};
  for (int part = 0; part < COUNT(by_slot); part++) {
    memcpy(s->by_slot + part * s->slots, by_slot[part], size * sizeof(int64_t));
    memset(s->by_slot + part * s->slots + size, 0, (s->slots - size) * sizeof(int64_t));
  }
  follow_sequences(w, &r), follow_pace(w, &r, tokens);
  if (r.has_signals) fit_chances(w, &r);
  retire_finished(w), commit_chunks(w, &chunks), preempt_while_full(w);
}
