// Runs Keel for the example, on a free port and in a temporary folder.
import { spawn } from "node:child_process";
import { randomUUID } from "node:crypto";
import { once } from "node:events";
import { mkdtemp, readFile, rm, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { fileURLToPath } from "node:url";

/** @typedef {(url: string, token: string) => Promise<void>} Use */

/** @param {Use} use */
export async function withRuntime(use) {
  const dir = await mkdtemp(join(tmpdir(), "keel-example-"));
  // Ctrl-C reaches the runtime too, and its end brings us to the cleaning up.
  process.on("SIGINT", () => (process.exitCode = 1));
  try {
    let config = await readFile(new URL("keel.yaml", import.meta.url), "utf8");
    if (process.env.MODEL_URL) config += '\nproviders: {local: {type: openai-chat, base_url: "${MODEL_URL}"}}\n';
    await writeFile(join(dir, "keel.yaml"), config);
    await serve(process.env.RUNTIME || (await build(dir)), dir, use);
  } finally {
    await rm(dir, { recursive: true });
  }
}

/** @param {string} dir */
async function build(dir) {
  console.log("Building the runtime. To use one that is installed, set RUNTIME=runtime.");
  const binary = join(dir, process.platform === "win32" ? "runtime.exe" : "runtime");
  const cwd = fileURLToPath(new URL("../..", import.meta.url));
  const [code] = await once(spawn("go", ["build", "-o", binary, "./cmd/runtime"], { cwd, stdio: "inherit" }), "exit");
  if (code !== 0) throw new Error("go build failed");
  return binary;
}

/** @param {string} binary @param {string} dir @param {Use} use */
async function serve(binary, dir, use) {
  const flags = ["--config", join(dir, "keel.yaml"), "--data", join(dir, "store"), "--listen", "127.0.0.1:0", "--http", "off", "--log-level", "warn"];
  const token = randomUUID();
  const runtime = spawn(binary, flags, { env: { ...process.env, KEEL_TOKEN: token }, stdio: ["ignore", "pipe", "inherit"] });
  await once(runtime, "spawn");
  const exited = once(runtime, "exit");
  try {
    for await (const line of createInterface({ input: runtime.stdout })) {
      const url = line.match(/nats:\/\/\S+/);
      if (url) return await use(url[0], token);
    }
    throw new Error("the runtime did not start");
  } finally {
    runtime.kill();
    await exited;
  }
}
