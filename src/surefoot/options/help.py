"""The `--help` of the commands that run a model: one spelling of each option, grouped."""

ENGINE = """
model:
  --tokenizer NAME                a tokenizer other than the model's
  --revision REV                  a branch, tag or commit on Hugging Face
  --tokenizer-revision REV        the same for the tokenizer
  --download-dir DIR              where downloads are kept [Hugging Face's cache]
  --load-format auto|dummy        dummy draws random weights
  --dtype TYPE                    bfloat16, float16 or float32 [the checkpoint's]
  --quantization int8|int4        quantize float weights at load
  --max-model-len N               context length [the model's]
  --chat-template FILE            a Jinja template, or its text [the tokenizer's]
  --plain-special-tokens          special tokens spelled in messages stay plain text
  --hf-overrides JSON             entries that replace those of config.json

device:
  --device cpu|cuda|reference     reference is plain torch, and slow [cuda if there is a GPU]
  --threads N                     [the physical cores that this process may use]
  --isa NAME                      the kernels' instruction set [the best that the CPU has]
  --enforce-eager                 run op by op, instead of replaying a recorded pass
  --steps-in-flight N             2 launches a step before the last is collected [by device]
  --tensor-parallel-size N        ranks that share the model [1]
  --distributed-executor-backend mp|ray
                                  ranks are local processes, or on a Ray cluster [mp]

batching and cache:
  --max-num-seqs N                sequences that run at once [128]
  --max-num-batched-tokens N      most tokens in one step [512]
  --max-total-tokens N            size of the KV pool [from free memory]
  --kv-cache-memory-bytes N       the same in bytes, such as 8G
  --gpu-memory-utilization SHARE  how much of each GPU to fill [0.9]
  --no-enable-prefix-caching      compute every prompt anew
  --watchdog-timeout SECONDS      replace an engine that makes no progress this long [30]

sampling:
  --seed N                        makes requests without a seed repeatable
  --generation-config SOURCE      sampling defaults: auto, none or a folder [auto]
  --override-generation-config JSON
                                  sampling defaults that beat those
  --logprobs-mode MODE            {raw,processed}_{logprobs,logits} [raw_logprobs]
  --max-logprobs N                most top logprobs that a request may ask for [20]

speculation (it changes speed, never output):
  --speculative-model NAME        a small model with the same tokenizer, or a draft head
  --speculative-revision REV      its revision
  --speculative-quantization Q    int8, int4 or none [auto]
  --speculative-max-model-len N   longer sequences go without the draft model
  --speculative-draft-tensor-parallel-size N
                                  1, or the model's size to shard the draft model too [1]
  --num-speculative-tokens N      most tokens that a draft runs ahead
  --speculative-eagle-topk N      most branches at each node of a draft
  --speculative-num-draft-tokens N
                                  most nodes in a draft
  --speculative-policy POLICY     fixed always spends those limits [adaptive]
  --speculative-config JSON       the same options, in vLLM's form
  --shared-lookup                 also draft from other requests' text
  --no-lookup                     do not draft from the request's own text
  --no-speculation                do not draft at all
"""

REPLIES = """
replies:
  --served-model-name NAME...     the names that requests may use [MODEL]
  --tool-call-parser NAME         the format of the model's tool calls [from its template]
  --reasoning-parser NAME         the format of its reasoning text
  --default-chat-template-kwargs JSON
                                  variables for the chat template
  --no-constrain-tool-calls       let an opened tool call depart from its schema
  --return-tokens-as-token-ids    write tokens in logprobs as token_id:N
"""

HTTP = """
http:
  --host ADDRESS                  0.0.0.0 serves other machines too [127.0.0.1]
  --port N                        [8000]
  --api-key KEY...                require one of these [$SUREFOOT_API_KEY, $VLLM_API_KEY]
  --allowed-origins ORIGIN...     web origins that may call the server [none]
  --uds PATH                      listen on a Unix socket instead
  --root-path PREFIX              the path under which a proxy serves this server
  --ssl-certfile FILE             serve HTTPS with this certificate
  --ssl-keyfile FILE              its private key
  --ssl-keyfile-password TEXT     the key's password
  --ssl-ca-certs FILE             the authorities that sign clients' certificates
  --ssl-cert-reqs N               clients' certificates: 1 optional, 2 required [0]
  --ssl-ciphers LIST              OpenSSL's cipher list, for TLS 1.2
  --otlp-traces-endpoint URL      send OpenTelemetry spans here
  --max-queued-requests N         answer 503 when more wait than this
  --max-queued-sequences N        the same, counting prompts times samples [65536]
  --max-body-bytes N              [32M]
  --stream-interval N             fewest tokens in a stream's chunk [1]
  --incremental-streaming-output  /generate streams deltas, not the text so far
  --keep-alive-timeout SECONDS    how long idle connections are kept [120]
  --shutdown-timeout SECONDS      how long requests may go on after SIGTERM [25]
  --no-access-log                 log no line per request
"""

GENERAL = """
general:
  --config FILE                   YAML with any of these options; flags beat it
  --log-level LEVEL               debug, info, warning or error
  --disable-log-stats             log no periodic line of figures

MODEL is a folder, or a name or page address on Hugging Face. The flags of vLLM and SGLang work
too, as do unique prefixes and underscores. In sizes, 32k is 32,000 and 32K is 32,768."""


def is_asked_for(arguments: list[str]) -> bool:
    # vLLM also has --help=TOPIC.
    return any(argument.partition("=")[0] in ("-h", "--help") for argument in arguments)
