#include "python/tapes.h"

#include "python/torch.h"

namespace dvm {
namespace {

// The fields of tape.py's Player, Tape and Step.
enum { kTapes, kSettings, kLock, kFormatOf };
enum { kConstants, kSteps, kResults };
enum { kFunction, kArguments, kLastUses };

// All that a tape depends on. A float is never a size, so a tape takes any.
Owned key_of(PyObject* player, PyObject* const* args, Py_ssize_t count) {
  std::vector<int64_t> key;
  key.reserve(16 * count + 4);
  PyObject* const settings = item(player, kSettings);
  for (Py_ssize_t at = 0; at < PyTuple_Size(settings); ++at)
    key.push_back(to_integer(result_of(item(settings, at)).get()));
  const auto format_of = reinterpret_cast<FormatOf>(PyLong_AsVoidPtr(item(player, kFormatOf)));
  for (Py_ssize_t at = 0; at < count; ++at) {
    if (describe_tensor(args[at], format_of, key)) continue;
    int overflow = 0;
    const int64_t value = PyLong_Check(args[at]) ? PyLong_AsLongLongAndOverflow(args[at], &overflow) : 0;
    key.insert(key.end(), {-1, reinterpret_cast<intptr_t>(Py_TYPE(args[at])), value, overflow});
  }
  return own(PyBytes_FromStringAndSize(reinterpret_cast<const char*>(key.data()), key.size() * sizeof key[0]));
}

Owned play(PyObject* tape, PyObject* const* args, Py_ssize_t count) {
  PyObject *const constants = item(tape, kConstants), *const steps = item(tape, kSteps);
  std::vector<Owned> made(PyTuple_Size(steps));
  // A tape numbers its arguments first and then its steps' results, and counts its constants down from -1.
  const auto values = [&](PyObject* numbers) {
    return tuple_of(PyTuple_Size(numbers), [&](size_t at) {
      const int64_t number = to_integer(item(numbers, at));
      return share(number < 0       ? item(constants, ~number)
                   : number < count ? args[number]
                                    : made.at(number - count).get());
    });
  };
  for (size_t at = 0; at < made.size(); ++at) {
    PyObject *const step = item(steps, at), *const dead = item(step, kLastUses);
    made[at] = own(PyObject_Call(item(step, kFunction), values(item(step, kArguments)).get(), nullptr));
    for (Py_ssize_t each = 0; each < PyTuple_Size(dead); ++each) made.at(to_integer(item(dead, each)) - count).reset();
  }
  return values(item(tape, kResults));
}

}  // namespace

PyObject* play_tape(PyObject*, PyObject* const* args, Py_ssize_t count) {
  return translating_errors("dvm", [&] {
    if (count < 2 || !PyTuple_Check(args[0])) throw Error{Error::kTypeError, "expected a player and a function"};
    PyObject *const player = args[0], *const record = args[1];
    const Owned key = key_of(player, args + 2, count - 2);
    const Within locked(item(player, kLock));
    if (PyObject* const tape = PyDict_GetItem(item(player, kTapes), key.get()))
      return play(share(tape).get(), args + 2, count - 2).release();
    const Owned given = tuple_of(count - 2, [&](size_t at) { return share(args[at + 2]); });
    return call(record, key.get(), given.get()).release();
  });
}

}  // namespace dvm
