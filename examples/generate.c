/* Greedy decoding from C, with no Python and no libtorch. docs/serving.md shows how to build it.
 *
 *   generate decoder.weights COUNT TOKEN...
 *
 * It prints the COUNT tokens that follow the prompt's. The library is built from what serve.py saves.
 */
#include <stdio.h>
#include <stdlib.h>

#include "decoder.h"

static void check(int status) {
  if (!status) return;
  fprintf(stderr, "generate: %s\n", decoder_error());
  exit(1);
}

/* Adds these tokens to the model's cache, and returns the likeliest next one. */
static int64_t next_token(decoder_model* model, int64_t* tokens, int64_t count) {
  int64_t shape[] = {1, count}, best = 0;
  const DLTensor ids = {.data = tokens, .device = {kDLCPU, 0}, .ndim = 2, .dtype = {kDLInt, 64, 1}, .shape = shape};
  DLManagedTensorVersioned* result;
  check(decoder_run(model, &ids, 1, &result, 1));
  const float* logits = result->dl_tensor.data;
  for (int64_t token = 1; token < result->dl_tensor.shape[1]; ++token)
    if (logits[token] > logits[best]) best = token;
  result->deleter(result);
  return best;
}

int main(int argc, char** argv) {
  if (argc < 4) return fprintf(stderr, "usage: generate decoder.weights COUNT TOKEN...\n"), 2;
  decoder_model* model;
  check(decoder_open(argv[1], &model));
  int64_t length = argc - 3, *tokens = malloc(length * sizeof *tokens);
  for (int at = 0; at < length; ++at) tokens[at] = atoll(argv[3 + at]);
  for (int left = atoi(argv[2]); left > 0; --left, length = 1) {
    tokens[0] = next_token(model, tokens, length);
    printf("%lld\n", (long long)tokens[0]);
  }
  free(tokens);
  decoder_close(model);
}
