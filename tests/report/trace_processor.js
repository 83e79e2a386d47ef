// Run Perfetto's trace processor from the folder of its web interface, as the web worker that it expects to be.
// A request comes on stdin behind its length. The replies go to stdout in the same way, and a length of 0 ends them.
const fs = require("fs");
const path = require("path");
const vm = require("vm");

const folder = process.argv[2];
const worker = {
  console: { log: console.error, warn: console.error, error: console.error },
  location: { href: "file:///" },
  WorkerGlobalScope: class {},
  XMLHttpRequest: class {
    open(method, name) { this.response = fs.readFileSync(path.join(folder, name)); }
    send() {}
  },
  URL, TextDecoder, performance, setTimeout, crypto: require("crypto").webcrypto,
};
worker.self = worker;
vm.runInNewContext(fs.readFileSync(path.join(folder, "engine_bundle.js"), "utf8"), worker);
const Bytes = vm.runInContext("Uint8Array", worker);

function read(count) {
  const bytes = new Bytes(count);
  for (let at = 0, got; at < count; at += got) {
    if (!(got = fs.readSync(0, bytes, at, count - at))) process.exit(0);
  }
  return bytes;
}

function reply(bytes) {
  const framed = Buffer.concat([Buffer.alloc(4), bytes]);
  framed.writeUInt32LE(bytes.length);
  for (let at = 0; at < framed.length; ) at += fs.writeSync(1, framed, at);
}

const port = { postMessage: reply };
worker.onmessage({ data: port });
setTimeout(() => {
  for (;;) {
    port.onmessage({ data: read(Buffer.from(read(4)).readUInt32LE()) });
    reply(Buffer.alloc(0));
  }
});
