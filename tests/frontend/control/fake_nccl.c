// Stands in for NCCL on a rank that only receives. The id is the path of a pipe, on which each
// broadcast comes as its size and its bytes. Like NCCL, it needs both sides to agree on the size.
#include <stdio.h>

typedef struct {
  char path[128];
} Id;

int ncclCommInitRank(FILE** comm, int ranks, Id id, int rank) {
  *comm = fopen(id.path, "rb");
  return !*comm || ranks != 2 || rank != 1;
}

int ncclAllReduce(void* in, void* out, size_t count, int type, int op, FILE* comm, void* stream) {
  return count != 1 || type != 7 || op != 0 || !comm || stream;
}

int ncclBroadcast(void* in, void* out, size_t count, int type, int root, FILE* comm, void* stream) {
  size_t size;
  if (fread(&size, sizeof size, 1, comm) != 1 || size != count || type != 1 || root) return 1;
  return fread(out, 1, count, comm) != count;
}

const char* ncclGetErrorString(int status) { return "remote process exited"; }
