"""Changes to a running engine, and the front's record of them, which outlives the engine.

New weights always reach the engine as a checkpoint, which it loads as it would at a start. Tensors
that come from a trainer are first written to one, so a restart or a wake can load them again.

| File | Job |
|---|---|
| controller.py | Pause, sleep and new weights, under vLLM's and SGLang's names |
| adapters.py | The LoRA adapters that requests can choose |
| queue.py | Sends the engine its orders, and gives the lasting ones again to the next engine |
| senders.py | The ways in which tensors come: as torch's, or from a trainer of either kind |
| store.py | Makes a checkpoint of the tensors that have come and of the model's others |
| tensor_files.py | Reads and writes the safetensors format, without torch |
| transfer.py | A trainer's process group: its receivers, and the broadcasts that they expect |
| receiver.py | The process that is a rank of such a group |
| nccl.py | The group that vLLM's trainers open, which torch.distributed cannot join |
"""
