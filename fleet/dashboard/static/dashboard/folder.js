// A folder that was picked in the browser, as the archive that the CLI would send.
import { call } from "./forms.js";

const BLOCK = 512;
const encode = (text) => new TextEncoder().encode(text);
const padding = (size) => new Uint8Array((BLOCK - (size % BLOCK)) % BLOCK);

function header(name, size, type) {
  const block = new Uint8Array(BLOCK);
  // A browser doesn't tell which files may be run, so all may.
  const fields = { 0: name, 100: "0000755", 124: size.toString(8).padStart(11, "0"), 148: "        ", 156: type, 257: "ustar  " };
  for (const [at, text] of Object.entries(fields)) block.set(encode(text), Number(at));
  block.set(encode(`${block.reduce((sum, byte) => sum + byte).toString(8).padStart(6, "0")}\0`), 148);
  return block;
}

/** GNU tar's long name comes before each file, so a path may have any length. */
function entry(path, file) {
  const name = encode(`${path}\0`);
  return [header("././@LongLink", name.length, "L"), name, padding(name.length), header("file", file.size, "0"), file, padding(file.size)];
}

async function commitOf(files) {
  const read = async (path) => (await files.get(`.git/${path}`)?.text())?.trim() ?? "";
  const head = await read("HEAD");
  const ref = head.match(/^ref: (.*)/)?.[1];
  const packed = (await read("packed-refs")).split("\n").find((line) => line.endsWith(` ${ref}`));
  const commit = ref ? (await read(ref)) || packed?.split(" ")[0] : head;
  return /^[0-9a-f]{40,64}$/.test(commit) ? { commit, branch: ref?.replace("refs/heads/", "") ?? "" } : null;
}

export async function pack(picked) {
  const files = new Map([...picked].map((file) => [file.webkitRelativePath.replace(/^[^/]*\//, ""), file]));
  // The server would leave these out too, but their names alone can be more than it takes.
  const venvs = [...files.keys()].filter((path) => path.endsWith("/pyvenv.cfg")).map((path) => path.replace(/pyvenv.cfg$/, ""));
  const listed = [...files].filter(([path]) => !/(^|\/)(\.git|__pycache__)\//.test(path) && !venvs.some((venv) => path.startsWith(venv)));
  const rules = listed.filter(([path]) => /(^|\/)\.(git|gpufleet)ignore$/.test(path));
  const { paths } = await call("POST", "/uploads/selection", {
    sizes: Object.fromEntries(listed.map(([path, file]) => [path, file.size])),
    ignore_files: Object.fromEntries(await Promise.all(rules.map(async ([path, file]) => [path, await file.text()]))),
  });
  const archive = new Blob([...paths.flatMap((path) => entry(path, files.get(path))), new Uint8Array(2 * BLOCK)]);
  return { archive, paths, git: await commitOf(files) };
}
