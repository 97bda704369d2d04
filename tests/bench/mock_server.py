"""A small OpenAI-compatible server, whose tokens are characters. Run it with a port to serve."""

import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class MockServer(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, port=0, name="mock", journal=None):
        super().__init__(("127.0.0.1", port), Handler)
        self.name = name
        self.journal = [] if journal is None else journal  # (name, body) of each generation.
        self.url = f"http://127.0.0.1:{self.server_port}"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(json.dumps({"data": [{"id": self.server.name}]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/tokenize":
            return self.reply(json.dumps({"tokens": list(map(ord, body["prompt"]))}))
        if self.path == "/detokenize":
            return self.reply(json.dumps({"prompt": "".join(map(chr, body["tokens"]))}))
        if body["max_tokens"] > 1000:
            return self.reply('{"error": {"message": "too many tokens"}}', 400)
        self.server.journal.append((self.server.name, body))
        prompt = body.get("prompt") or "".join(m["content"] for m in body["messages"])
        piece = {"text": "x"} if "prompt" in body else {"delta": {"content": "x"}}
        usage = {"prompt_tokens": len(prompt), "completion_tokens": body["max_tokens"]}
        chunks = [{"choices": [piece]}] * body["max_tokens"]
        chunks += [{"choices": [{"finish_reason": "length"}]}, {"choices": [], "usage": usage}]
        self.reply("".join(f"data: {json.dumps(c)}\n\n" for c in chunks) + "data: [DONE]\n\n")

    def reply(self, text, status=200):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    MockServer(int(sys.argv[1])).serve_forever()
