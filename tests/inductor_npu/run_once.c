/* Runs the library "net" on one tensor from stdin, and writes its first result to stdout.
 * The arguments are the weights, the dtype's code and bits, and the shape. */
#include <stdio.h>
#include <stdlib.h>

#include "net.h"

int main(int argc, char** argv) {
  static char data[1 << 22];
  int64_t shape[8], count = 1;
  for (int d = 4; d < argc; ++d) shape[d - 4] = atoll(argv[d]);
  const DLTensor input = {data, {kDLCPU, 0}, argc - 4, {atoi(argv[2]), atoi(argv[3]), 1}, shape, NULL, 0};
  DLManagedTensorVersioned* outputs[NET_OUTPUTS];
  net_model* model;
  if (!fread(data, 1, sizeof data, stdin) || net_open(argv[1], &model) || net_run(model, &input, 1, outputs, NET_OUTPUTS))
    return fputs(net_error(), stderr), 1;
  const DLTensor* result = &outputs[0]->dl_tensor;
  for (int d = 0; d < result->ndim; ++d) count *= result->shape[d];
  fwrite(result->data, 4, count, stdout);
}
