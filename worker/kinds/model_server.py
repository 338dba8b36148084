"""Model servers: the trainer's package answers OpenAI's API over one base and its adapters."""

from worker.kinds.base import Kind, StagedLaunch, trainer_command


class ModelServer(Kind):
    needs_trainer = has_port = writes_data = True

    def prepare(self, launch: StagedLaunch) -> list[str]:
        assert launch.spec.model_server
        (config := launch.folder.data / "server.json").write_text(launch.spec.model_server.model_dump_json())
        shares = [f"--vram-mb={one.vram_mb}" for one in launch.order.cards if one.vram_mb and not one.whole]
        return trainer_command("serving", config, *shares[:1])


KIND = ModelServer()
