// Runs Perfetto's trace processor, which is built for a browser's worker, in node.
// It takes a stream of requests on standard input, and gives the replies on standard output.
const fs = require("fs"), path = require("path"), vm = require("vm");

const bundle = process.argv[2], replies = [];
class XMLHttpRequest {
  open(method, address) { this.response = fs.readFileSync(path.join(path.dirname(bundle), path.basename(address))); }
  send() {}
}
const worker = { console, performance, crypto, TextDecoder, URL, setTimeout, XMLHttpRequest };
Object.assign(worker, { self: worker, WorkerGlobalScope: class {}, location: { href: "http://localhost/" } });
vm.runInNewContext(fs.readFileSync(bundle, "utf8"), worker);
const port = { postMessage: (reply) => replies.push(Buffer.from(reply)) };
worker.onmessage({ data: port });
setTimeout(() => {
  worker.requests = fs.readFileSync(0);
  port.onmessage({ data: vm.runInContext("new Uint8Array(requests)", worker) });
  process.stdout.write(Buffer.concat(replies));
});
