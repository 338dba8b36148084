"""A model server in this process, a stand-in for the adapters' download route, and stock PEFT's answers."""

import contextlib
import io
import json
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import peft
import torch
import transformers

from gpufleet.connection import Connection
from gpufleet.service_spec import ADAPTER_HEADER, ModelServerSpec
from trainer.serving.loading import load_service
from trainer.serving.server import Server

KEY, TOKEN = "service-key", "job-token"


@contextlib.contextmanager
def listening(server):
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    with server:
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class Download(BaseHTTPRequestHandler):
    def do_GET(self):
        number = self.path.removeprefix("/api/v1/adapters/").removesuffix("/download")
        self.server.asked.append(int(number))
        folder, body = self.server.folder / number, io.BytesIO()
        if is_found := folder.is_dir() and self.headers["Authorization"] == f"Bearer {TOKEN}":
            with zipfile.ZipFile(body, "w") as archive:
                for path in folder.iterdir():
                    archive.write(path, path.name)
        self.send_response(200 if is_found else 404)
        self.end_headers()
        self.wfile.write(body.getvalue() or b'{"detail": "No such adapter."}')

    def log_message(self, *_):
        pass


class Fixture:
    """A base and numbered adapters for it."""

    def __init__(self, base, folder, device="cpu"):
        self.base, self.folder, self.device = str(base), folder, device
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(base)
        self._stock = {}

    def add(self, number, template=None, summary=(), **lora):
        base = transformers.AutoModelForCausalLM.from_pretrained(self.base)
        torch.manual_seed(number)
        settings = {"r": 4, "lora_alpha": 4, "target_modules": "all-linear", **lora}
        config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **settings)
        model, folder = peft.get_peft_model(base, config), self.folder / str(number)
        for name, weights in model.named_parameters():
            if "modules_to_save" in name:
                weights.data += torch.randn_like(weights) / 2
        model.save_pretrained(folder)
        (folder / "training.json").write_text(json.dumps(dict(summary)))
        if template:
            (folder / "chat_template.jinja").write_text(template)
        return folder

    def stock_tokens(self, number, prompt, count):
        if number not in self._stock:
            model = transformers.AutoModelForCausalLM.from_pretrained(self.base).to(self.device)
            self._stock[number] = (
                peft.PeftModel.from_pretrained(model, self.folder / str(number)) if number else model
            )
        ids = self.tokenizer(prompt, return_tensors="pt").input_ids.to(self.device)
        made = self._stock[number].generate(
            input_ids=ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=count
        )
        return made[0, ids.shape[1] :].tolist()

    def stock(self, number, prompt, count):
        return self.tokenizer.decode(self.stock_tokens(number, prompt, count), skip_special_tokens=True)

    @contextlib.contextmanager
    def serving(self, vram_mb=None, **spec):
        registry = ThreadingHTTPServer(("127.0.0.1", 0), Download)
        registry.folder, registry.asked = self.folder, []
        self.downloads, self.unpacked = registry.asked, self.folder / "unpacked"
        self.unpacked.mkdir(parents=True, exist_ok=True)
        with listening(registry) as url:
            spec = ModelServerSpec(base_model=self.base, **spec)
            self.service = load_service(spec, Connection(url, TOKEN), self.unpacked, vram_mb)
            engine = threading.Thread(target=self.service.engine.run, daemon=True)
            engine.start()
            try:
                with listening(Server(0, KEY, self.service)) as self.url:
                    yield self
            finally:
                self.service.engine.close()
                engine.join()


def header(number):
    return {ADAPTER_HEADER: str(number)} if number else {}
