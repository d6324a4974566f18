"""Run the job on another machine. The worker here is a relay, which is started again whenever it is missed."""

import time
from collections.abc import Callable, Mapping

from filelock import FileLock

from tune_magics.base_models.hub import hub_token
from tune_magics.errors import TuneError
from tune_magics.host.secrets import adopt_secret
from tune_magics.jobs.executors import Executor, executor_named
from tune_magics.store.job_folder import JobFolder

KAGGLE_SECRETS = ("KAGGLE_API_TOKEN", "KAGGLE_USERNAME", "KAGGLE_KEY")


class Relayed(Executor):
    def start(self, folder: JobFolder, environment: Mapping[str, str]) -> Callable[[], bool]:
        sent = folder.away or folder.read_job().remote
        # Only the kernel can ask Colab or Kaggle for a secret. The relay inherits it.
        if sent and sent.target.startswith("hf-"):
            hub_token()
        for name in KAGGLE_SECRETS if sent and sent.target.startswith("kaggle") else ():
            adopt_secret(name)
        return executor_named("local").start(folder, environment)

    def stop(self, folder: JobFolder) -> None:
        away = folder.away
        super().stop(folder)
        if away:
            self._revive(folder)
        if away and away.cannot_stop and not away.lost:
            raise TuneError(f"{away.place} cannot stop a job from here, so it goes on.", away.cannot_stop)

    def sync(self, folder: JobFolder) -> None:
        if folder.history.ended is None and folder.away_file.exists():
            self._revive(folder)

    def _revive(self, folder: JobFolder) -> None:
        if folder.is_locked():
            return
        with FileLock(folder.path / "start.lock"):
            if folder.is_locked() or not folder.away_file.exists():
                return
            previous, has_exited = folder.history.started, self.start(folder, {})
            while folder.history.started is previous:
                if has_exited() and folder.history.started is previous:
                    raise folder.silent_failure()
                time.sleep(0.01)
