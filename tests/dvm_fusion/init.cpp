// The one process of bochs.py's Linux. It runs /program on /input, and writes the output to Bochs's debug port.
#include <fcntl.h>
#include <sys/io.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>

int main() {
  constexpr int kDebugPort = 0xe9, kShutdownPort = 0x8900;
  int ends[2], status = 1;
  if (iopl(3) || pipe(ends)) return 1;
  if (!fork()) {
    dup2(open("/input", O_RDONLY), 0), dup2(ends[1], 1);
    return execl("/program", "/program", nullptr);
  }
  close(ends[1]);
  outsb(kDebugPort, "<output>", 8);
  static char bytes[1 << 16];
  for (ssize_t count; (count = read(ends[0], bytes, sizeof bytes)) > 0;) outsb(kDebugPort, bytes, count);
  wait(&status);
  const char* end = __builtin_cpu_supports("avx512vl") ? "</avx512>" : __builtin_cpu_supports("avx2") ? "</avx2>" : "";
  if (!status) outsb(kDebugPort, end, std::strlen(end));
  outsb(kShutdownPort, "Shutdown", 8);
}
