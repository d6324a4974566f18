/** The one poll that the sidebar and the status bar share. */
import { Poll } from "@lumino/polling";
import { Signal } from "@lumino/signaling";
import { messageOf, type Run, type RunList, type Server } from "./server";

const BUSY_MS = 1000;
const WATCHED_MS = 3000;
const IDLE_MS = 10_000;
const SLOWEST_MS = 60_000;
const RUNS_A_PAGE = 25;

export class RunsModel {
  readonly changed = new Signal<this, void>(this);
  /** Null until the first answer. */
  list: RunList | null = null;
  /** Why the list may be out of date. */
  error = "";
  private limit = RUNS_A_PAGE;
  private wantsSearch = false;
  private watched = false;
  private readonly poll: Poll;

  constructor(
    private readonly server: Server,
    private readonly foldersInUse: () => string[],
  ) {
    this.poll = new Poll({
      name: "tune-magics:runs",
      factory: () => this.fetch(),
      frequency: { interval: IDLE_MS, backoff: true, max: SLOWEST_MS },
      standby: "when-hidden",
    });
  }

  get running(): Run[] {
    return this.list?.runs.filter((run) => run.status === "running") ?? [];
  }

  refresh(): void {
    void this.poll.refresh();
  }

  /** Also look for runs in folders that are not in use. */
  search(): void {
    this.wantsSearch = true;
    this.refresh();
  }

  showOlder(): void {
    this.limit += RUNS_A_PAGE;
    this.refresh();
  }

  setWatched(watched: boolean): void {
    this.watched = watched;
    if (watched) this.refresh();
  }

  async stop(run: Run): Promise<void> {
    try {
      await this.server.post("stop", { path: run.path });
    } finally {
      this.refresh();
    }
  }

  private async fetch(): Promise<void> {
    const near = [...new Set(this.foldersInUse())].map((folder) => ["near", folder]);
    const query = [["limit", `${this.limit}`], ["search", `${this.wantsSearch}`], ...near];
    this.wantsSearch = false;
    try {
      this.list = await this.server.get<RunList>("runs", query);
      this.error = "";
      const interval = this.running.length > 0 ? BUSY_MS : this.watched ? WATCHED_MS : IDLE_MS;
      this.poll.frequency = { ...this.poll.frequency, interval };
    } catch (error) {
      this.error = messageOf(error);
      throw error; // The poll then backs off.
    } finally {
      this.changed.emit();
    }
  }
}
