// Builds the panels into the Python package. With --check, fails if what is there is out of date.
import { existsSync, readFileSync } from "node:fs";
import { build } from "esbuild";

const checking = process.argv.includes("--check");
const banner = "/* Generated from labextension/src by `make js`. Do not edit. */";

const { outputFiles = [] } = await build({
  entryPoints: ["src/widgets/*.ts", "src/panel.css"],
  entryNames: "[name]",
  outdir: "../tune_magics/panels/static",
  bundle: true,
  minify: true,
  format: "esm",
  target: ["es2022", "chrome111", "firefox113", "safari16.2"],
  banner: { js: banner, css: banner },
  write: !checking,
});

const stale = outputFiles.filter(({ path, text }) => !existsSync(path) || readFileSync(path, "utf8") !== text);
if (stale.length > 0) {
  console.error(`Out of date, run \`make js\`: ${stale.map(({ path }) => path).join(", ")}`);
  process.exit(1);
}
