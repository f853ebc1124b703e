// The library's entry points. Structs mirror those in native.py; reference.py is the specification.
#include "attention.h"
#include "delta.h"
#include "matmul.h"
#include "mlp.h"
#include "packing.h"
#include "team.h"
#include "truncation.h"

// `inputs` makes attention's queries, keys and values, or a delta net's projections if there is one.
typedef struct {
  Matrix inputs, out;
  const float *mixer_norm, *mlp_norm, *query_norm, *key_norm;
  const DeltaNet *delta;
  const Experts *experts;  // or null; with them, `mlp` is the shared expert if it has any data
  Mlp mlp;
  int32_t window, is_gated;
} Layer;

typedef struct {
  const Layer *layers;
  const float *final_norm, *cos, *sin;
  int32_t num_layers, hidden, heads, kv_heads, head_dim, rotated_half;
  int32_t wide, narrow;  // the most outputs and the most inputs of any matrix
  float eps;
} Stack;

// Each pointer is to the first layer of its kind, and each size is of one layer.
typedef struct {
  char *keys, *values;
  float *states, *recent;
  int64_t pages_size, states_size, recent_size;
  int32_t ring, is_half;
} Cache;

typedef struct {
  const int32_t *layers;
  float *states;  // [tokens, count, hidden]
  int32_t count;
} Taps;

static void team_tap(const Stack *s, const Taps *taps, int layer, const float *x, int tokens) {
  for (int tap = 0; tap < taps->count; tap++) {
    if (taps->layers[tap] != layer) continue;
#pragma omp for nowait
    for (int64_t t = 0; t < tokens; t++)
      memcpy(taps->states + (t * taps->count + tap) * s->hidden, x + t * s->hidden, s->hidden * sizeof(float));
  }
}

static void team_rms_norm(const Stack *s, const float *x, const float *weight, int tokens, float *out) {
#pragma omp for nowait
  for (int64_t t = 0; t < tokens; t++) rms_norm(x + t * s->hidden, weight, s->hidden, s->eps, out + t * s->hidden);
}

static void team_rotate_and_store(const Stack *s, const Layer *layer, const Batch *b, float *qkv, char *keys,
                                  char *values, int is_half) {
  const int dim = s->head_dim, half = s->rotated_half, rotated = s->heads + s->kv_heads;
#pragma omp for collapse(2) nowait
  for (int64_t t = 0; t < b->tokens; t++)
    for (int head = 0; head < rotated; head++) {
      float *x = qkv + t * layer->inputs.outputs + head * dim;
      const float *cos = s->cos + (int64_t)b->positions[t] * half, *sin = s->sin + (int64_t)b->positions[t] * half;
      if (layer->query_norm) rms_norm(x, head < s->heads ? layer->query_norm : layer->key_norm, dim, s->eps, x);
      for (int i = 0; i < half; i++) {
        float low = x[i], high = x[half + i];
        x[i] = low * cos[i] - high * sin[i];
        x[half + i] = high * cos[i] + low * sin[i];
      }
      if (head < s->heads) continue;
      int64_t page = ((int64_t)(b->slots[t] / PAGE) * s->kv_heads + head - s->heads) * PAGE * dim;
      int offset = b->slots[t] % PAGE;
      for (int d = 0; d < dim; d++) store_cached(keys, page + d * PAGE + offset, x[d], is_half);
      for (int d = 0; d < dim; d++) store_cached(values, page + offset * dim + d, x[s->kv_heads * dim + d], is_half);
    }
}

// From `layer->inputs` in `scratch->wide` to what `layer->out` takes, in `scratch->narrow`.
static void team_attend(Team *team, const Stack *s, const Layer *layer, const Batch *b, char *keys, char *values,
                        int is_half, const Scratch *scratch) {
  const int width = s->heads * s->head_dim, stride = layer->inputs.outputs;
  Attention attention = {scratch->wide, keys, values, scratch->narrow, stride, s->heads, s->kv_heads, s->head_dim,
                         layer->window, is_half, 1 / sqrtf(s->head_dim)};
  team_rotate_and_store(s, layer, b, scratch->wide, keys, values, is_half), team_wait(team);
  team_attention(&attention, b), team_wait(team);
  if (!layer->is_gated) return;
#pragma omp for nowait
  for (int64_t t = 0; t < b->tokens; t++)
    for (int i = 0; i < width; i += LANES)
      *(vec *)(scratch->narrow + t * width + i) *= sigmoid(*(vec *)(scratch->wide + (t + 1) * stride - width + i));
  team_wait(team);
}

// The whole decoder in one call: a small drafter would otherwise spend most of its step in Python.
// `x` is overwritten. `wide` and `narrow` are scratch, for a matmul's output and its input.
void run_stack(const Stack *s, const Batch *b, const int32_t *state_plan, float *x, const Cache *cache, float *wide,
               float *narrow, float *out, const Taps *taps, int threads) {
  Team team = NEW_TEAM;
  Scratch scratch = {wide, narrow, new_packed(b->tokens, s->narrow)};
  Routing routing = {0};
  float *prepared = NULL;
  for (const Layer *layer = s->layers; layer < s->layers + s->num_layers; layer++) {
    if (layer->experts && !routing.weights) routing = new_routing(layer->experts, b->tokens);
    if (layer->delta && !prepared) prepared = new_prepared(layer->delta, b, cache->ring);
  }
#pragma omp parallel num_threads(threads)
  {
    for (int64_t index = 0, recurrent = 0; index < s->num_layers; index++) {
      const Layer *layer = s->layers + index;
      team_tap(s, taps, index, x, b->tokens);
      team_rms_norm(s, x, layer->mixer_norm, b->tokens, out), team_wait(&team);
      team_matmul(&team, &layer->inputs, out, b->tokens, scratch.packed, wide, 0), team_wait(&team);
      if (layer->delta) {
        Recurrence r = {layer->delta, b, state_plan, wide, prepared, cache->states + recurrent * cache->states_size,
                        cache->recent + recurrent * cache->recent_size, cache->ring};
        team_delta_net(&team, &r, s->eps, narrow), recurrent++;
      } else {
        const int64_t first = (index - recurrent) * cache->pages_size * cached_bytes(cache->is_half);
        team_attend(&team, s, layer, b, cache->keys + first, cache->values + first, cache->is_half, &scratch);
      }
      team_matmul(&team, &layer->out, narrow, b->tokens, scratch.packed, x, 1), team_wait(&team);
      team_rms_norm(s, x, layer->mlp_norm, b->tokens, out), team_wait(&team);
      if (layer->experts) team_experts(&team, layer->experts, &layer->mlp, out, b->tokens, &routing, &scratch, x);
      else team_mlp(&team, &layer->mlp, out, b->tokens, &scratch, x, 1);
    }
    team_tap(s, taps, s->num_layers, x, b->tokens);
    team_rms_norm(s, x, s->final_norm, b->tokens, out), team_wait(&team);
  }
  free(scratch.packed), free(prepared), free_routing(&routing);
}

void matmul(const Matrix *w, const float *x, int rows, float *out, int threads) {
  if (!rows) return;
  Team team = NEW_TEAM;
  char *packed = new_packed(rows, w->inputs);
#pragma omp parallel num_threads(threads)
  team_matmul(&team, w, x, rows, packed, out, 0), team_wait(&team);
  free(packed);
}

void attention(const Attention *a, const Batch *b, int threads) {
  Team team = NEW_TEAM;
#pragma omp parallel num_threads(threads)
  team_attention(a, b), team_wait(&team);
}

INLINE uvec mix32(uvec x) {
  x = (x ^ x >> 16) * 0x7feb352du;
  x = (x ^ x >> 15) * 0x846ca68bu;
  return x ^ x >> 16;
}

INLINE vec gumbel(int64_t key, ivec ids) {
  uvec bits = mix32(mix32((uvec)ids ^ (uint32_t)key) + (uint32_t)(key >> 32));
  return -vlog(-vlog((__builtin_convertvector((ivec)(bits >> 9), vec) + 0.5f) * 0x1p-23f));
}

#define MIN_PARALLEL 65536  // scores; fewer take less time than waking a thread

// `keys` is null when every row is greedy.
void sample(const float *logits, int64_t stride, int rows, int vocab, const int64_t *keys, int64_t *tokens,
            float *shares, int threads) {
#pragma omp parallel for num_threads(threads) if (rows > 1 && (int64_t)rows * vocab > MIN_PARALLEL)
  for (int row = 0; row < rows; row++) {
    float *scores = malloc(sizeof(float) * (vocab + LANES));
    vec best = splat(-INFINITY), total = splat(0);
    ivec ids, best_ids = {0};
    for (int i = 0; i < LANES; i++) ids[i] = i;
    for (int i = 0; i < vocab; i += LANES, ids += LANES) {
      vec score = load_some(logits + row * stride + i, vocab - i, -INFINITY);
      if (keys && keys[row]) score += gumbel(keys[row], ids);
      *(vec *)(scores + i) = score;
      best_ids = (ivec)choose(score > best, (vec)ids, (vec)best_ids);
      best = choose(score > best, score, best);
    }
    float top = max_lanes(best);
    int token = vocab - 1;
    for (int i = 0; i < LANES; i++)
      if (best[i] == top) token = MIN(token, best_ids[i]);
    for (int i = 0; i < vocab; i += LANES) total += vexp(*(vec *)(scores + i) - top);
    tokens[row] = token;
    shares[row] = 1 / sum_lanes(total);
    free(scores);
  }
}

void keep_likeliest(float *scores, int64_t stride, int rows, int vocab, const int64_t *top_k, const float *top_p,
                    int threads) {
#pragma omp parallel for num_threads(threads) if (rows > 1)
  for (int row = 0; row < rows; row++)
    if (top_k[row] || top_p[row] < 1) keep_likeliest_in(scores + row * stride, vocab, top_k[row], top_p[row]);
}

int lanes(void) { return LANES; }
int has_integer_dots(void) { return HAS_INTEGER_DOTS; }
int has_int16_dots(void) { return HAS_INT16_DOTS; }
int has_bfloat16_dots(void) { return HAS_BFLOAT16_DOTS; }
int has_amx(void) { return HAS_AMX && may_use_amx(); }
