// Runs Perfetto's trace processor, as built for its web UI, on RPC requests from stdin.
// Usage: node perfetto_engine.js FOLDER_WITH_THE_ENGINE < requests > replies
const fs = require("fs");
const path = require("path");
const vm = require("vm");

const folder = process.argv[2];

// The engine expects to be a web worker, which fetches its WebAssembly synchronously.
class FileRequest {
  open(_method, name) {
    this.file = path.join(folder, path.basename(name));
  }
  send() {
    this.response = fs.readFileSync(this.file);
  }
}
const worker = {
  console: { log() {}, warn: console.error, error: console.error },
  crypto: require("crypto").webcrypto,
  location: { href: "file:///engine_bundle.js" },
  WorkerGlobalScope: class {},
  XMLHttpRequest: FileRequest,
  performance,
  setTimeout,
  TextDecoder,
  Uint8Array,
};
worker.self = worker;
vm.runInNewContext(fs.readFileSync(path.join(folder, "engine_bundle.js"), "utf8"), worker);

setTimeout(() => {
  const replies = [];
  const port = { postMessage: (reply) => replies.push(reply) };
  worker.onmessage({ data: port });
  port.onmessage({ data: new Uint8Array(fs.readFileSync(0)) });
  process.stdout.write(Buffer.concat(replies));
});
