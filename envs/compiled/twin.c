// The entry points, and the feeding of a load: envs/world.py and envs/loads.py.
// layout.py writes the structs and the constants in capitals. A request's id is its row.
#include "observation.h"
#include "scheduler.h"
#include "monitor.h"
#include "step.h"
#include "drafting.h"
#include "rules.h"
#include "arrays.h"

int64_t world_bytes(void) { return sizeof(Episode); }

static bool is_done(const Shared *s) {
  return s->held_tokens ? s->totals.tokens >= s->held_tokens : s->totals.finished == s->count;
}

// Go on to the next step that has a sequence to decode. Steps before it read `budget` tokens, in this order.
static void look(Episode *w, int64_t budget, double length_penalty) {
  Shared *s = &w->s;
  while (s->held_tokens || !is_done(s)) {
    if (s->held_tokens) {
      for (; s->size + s->num_waiting < s->concurrency && w->submitted < s->count; w->submitted++)
        s->states[s->waiting[s->num_waiting++] = w->submitted].arrival = s->now;
      while (read_prompts(w, MAX(FILL_BUDGET, default_budget(w, 0)), 0)) {
      }
      break;
    }
    if (!s->size && !s->num_waiting && s->states[w->submitted].arrival > s->now) {
      s->totals.idle_seconds += s->states[w->submitted].arrival - s->now;
      s->now = s->states[w->submitted].arrival;
    }
    while (w->submitted < s->count && s->states[w->submitted].arrival <= s->now)
      s->waiting[s->num_waiting++] = w->submitted++;
    if (s->size || !read_prompts(w, budget > 0 ? budget : default_budget(w, 0), length_penalty)) break;
    s->totals.wall_seconds = s->now;
  }
  observe(w);
}

void world_start(Episode *w) {
  look(w, -1, w->s.constants.length_penalty);
  show(w);
}

// One of `action` and `plan` is NULL. Returns whether the load is done.
int world_step(Episode *w, const int64_t *action, const Plan *plan) {
  Shared *s = &w->s;
  Plan decoded;
  if (action) plan_action(w, action, &decoded), plan = &decoded;
  step(w, plan);
  world_start(w);
  int64_t lost = s->totals.finished - s->totals.met;
  for (int i = 0; i < s->size; i++) lost += w->advice.is_lost[i];
  for (int i = 0; i < s->num_waiting; i++) lost += urgency(w, s->states + s->waiting[i]).is_hopeless;
  double busy_seconds = s->totals.wall_seconds - s->totals.idle_seconds;
  s->tally.lost = lost - w->lost, s->tally.busy_seconds = busy_seconds - w->counted_busy_seconds;
  w->lost = lost, w->counted_busy_seconds = busy_seconds;
  return is_done(s);
}

// A whole load under a table of settings, by rising batch size; without any, under the slack rule.
void world_play(Episode *w, const Setting *table, int count) {
  Shared *s = &w->s;
  Plan plan;
  int64_t idle_budget = count ? table->step_tokens : 0;
  double idle_penalty = !count ? s->constants.length_penalty : idle_budget ? -1 : 0;
  while (!is_done(s)) {
    look(w, idle_budget, idle_penalty);
    if (!s->size) return;
    int at = 0;
    while (at + 1 < count && table[at + 1].from_batch_size <= s->size) at++;
    if (count) plan_setting(w, table + at, &plan);
    else advise(w, &s->constants, -1, -1, &w->advice), plan_advice(w, &w->advice, w->advice.uses_main, &plan);
    step(w, &plan);
  }
}
