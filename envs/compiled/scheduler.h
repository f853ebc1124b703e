// Whose prompt is read next, and who gives way: engine/scheduler.py, with the cache of envs/twin.py.

typedef struct {
  int count;
  int64_t rows[SLOTS], tokens, chunks;
  double context, pairs;
} Chunks;
typedef struct {
  bool goes_last;
  double rank;
} Turn;

static void insert_row(int64_t *rows, int64_t *count, int64_t row) {
  int64_t at = (*count)++;
  for (; at && rows[at - 1] > row; at--) rows[at] = rows[at - 1];
  rows[at] = row;
}

static bool remove_row(int64_t *rows, int64_t *count, int64_t row) {
  for (int64_t at = 0; at < *count; at++)
    if (rows[at] == row) return memmove(rows + at, rows + at + 1, (--*count - at) * sizeof *rows), true;
  return false;
}

static bool is_admitted(const Episode *w, int64_t row) {
  for (int at = w->num_admitted - 1; at >= 0 && w->admitted[at] >= row; at--)
    if (w->admitted[at] == row) return true;
  return false;
}

static inline int64_t footprint(const State *state) {
  return ((state->context + PAGE_TOKENS - 1) / PAGE_TOKENS + 1) * PAGE_TOKENS;
}

static double cache_held(const Episode *w) {
  int64_t held = 0;
  if (w->s.capacity < INFINITY)
    for (int i = 0; i < w->num_admitted; i++) held += footprint(w->s.states + w->admitted[i]) - PAGE_TOKENS;
  return held;
}

static Turn turn_of(const Episode *w, int64_t row, double length_penalty) {
  if (length_penalty < 0) return (Turn){false, row};
  const State *state = w->s.states + row;
  Urgency u = urgency(w, state);
  return (Turn){u.is_hopeless && w->s.now < u.due + PATIENCE_SECONDS,
                u.due + length_penalty * per_prompt_token(w) * state->unread};
}

static inline bool is_before(Turn a, Turn b) {
  return a.goes_last != b.goes_last ? b.goes_last : a.rank < b.rank;
}

static double room_beside(const Episode *w, int64_t blocked, double length_penalty) {
  Turn turn = turn_of(w, blocked, length_penalty);
  double room = w->s.capacity - footprint(w->s.states + blocked);
  for (int i = 0; i < w->num_admitted; i++)
    if (!is_before(turn_of(w, w->admitted[i], length_penalty), turn))
      room -= footprint(w->s.states + w->admitted[i]);
  return room;
}

static bool can_read(const Episode *w) { return w->s.num_waiting && w->s.size < w->s.concurrency; }

// Few prompts get a turn in one step, so each is found by a scan, and the queue is never sorted.
static void schedule(Episode *w, int64_t budget, double length_penalty, Chunks *out) {
  Shared *s = &w->s;
  out->count = out->tokens = out->chunks = out->context = out->pairs = 0;
  if (!can_read(w) || budget <= 0) return;
  int64_t counts[SLOTS];
  struct {
    Turn turn;
    bool is_past;
  } *queue = malloc(s->num_waiting * sizeof *queue);
  for (int i = 0; i < s->num_waiting; i++)
    queue[i].turn = turn_of(w, s->waiting[i], length_penalty), queue[i].is_past = false;
  for (double allowance = INFINITY; budget > 0;) {
    double vacancy = s->capacity - cache_held(w) - (w->num_admitted - 1) * PAGE_TOKENS;
    double room = w->num_admitted >= s->concurrency ? 0
                  : allowance < INFINITY            ? MIN(allowance, vacancy)
                                                    : INFINITY;
    int first = -1;
    for (int i = 0; i < s->num_waiting; i++) {
      if (queue[i].is_past || (first >= 0 && !is_before(queue[i].turn, queue[first].turn))) continue;
      if (footprint(s->states + s->waiting[i]) <= room || is_admitted(w, s->waiting[i])) first = i;
    }
    if (first < 0) break;
    queue[first].is_past = true;
    int64_t row = s->waiting[first];
    const State *state = s->states + row;
    if (!is_admitted(w, row)) {
      if (footprint(state) > vacancy) {
        allowance = fmin(allowance, room_beside(w, row, length_penalty));
        continue;
      }
      insert_row(w->admitted, &w->num_admitted, row);
      allowance -= footprint(state);
    }
    int64_t count = MIN(state->unread, budget), cached = state->context - 1 - state->unread;
    counts[out->count] = count, out->rows[out->count++] = row, budget -= count;
    out->tokens += count, out->chunks += count > 0, out->context += cached * (count > 0),
        out->pairs += count * (cached + count / 2.0);
  }
  for (int i = 0; i < out->count; i++) s->states[out->rows[i]].unread -= counts[i];
  free(queue);
}

static void commit_chunks(Episode *w, const Chunks *chunks) {
  Shared *s = &w->s;
  for (int i = 0; i < chunks->count; i++) {
    if (s->states[chunks->rows[i]].unread) continue;
    remove_row(s->waiting, &s->num_waiting, chunks->rows[i]);
    insert_row(s->running, &s->size, chunks->rows[i]);
  }
}

static void preempt_while_full(Episode *w) {
  Shared *s = &w->s;
  while (cache_held(w) > s->capacity) {
    int64_t row = w->admitted[--w->num_admitted];
    if (remove_row(s->running, &s->size, row)) insert_row(s->waiting, &s->num_waiting, row);
    s->states[row].unread = s->states[row].context - 1, s->hidden[row].drafter_read = 0;
  }
}
