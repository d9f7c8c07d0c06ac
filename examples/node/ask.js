// Asks a leaveout server which training rows drove a prediction, and what it would be without them.
//
//   npm ci
//   node ask.js iris 6.0 2.7 5.1 1.6
//
// It reads LEAVEOUT_ADDRESS, LEAVEOUT_TOKEN and, for TLS, LEAVEOUT_CA_CERT.
import { readFileSync } from "node:fs";
import { fileURLToPath } from "node:url";

import grpc from "@grpc/grpc-js";
import { loadSync } from "@grpc/proto-loader";

const [name, ...numbers] = process.argv.slice(2);
const values = numbers.map(Number);
if (!values.length || values.some(Number.isNaN)) {
  console.error("usage: node ask.js MODEL NUMBER...");
  process.exit(2);
}

const protos = loadSync("leaveout/v1/influence_service.proto", {
  includeDirs: [fileURLToPath(new URL("../../protos", import.meta.url))],
  longs: Number,
  defaults: true,
});
const { InfluenceService } = grpc.loadPackageDefinition(protos).leaveout.v1;

const { LEAVEOUT_ADDRESS: address, LEAVEOUT_TOKEN: token, LEAVEOUT_CA_CERT: authority } = process.env;
const credentials = authority ? grpc.credentials.createSsl(readFileSync(authority)) : grpc.credentials.createInsecure();
const service = new InfluenceService(address || "127.0.0.1:50051", credentials);
const metadata = new grpc.Metadata();
if (token) metadata.set("authorization", `Bearer ${token}`);

const ask = (method, request) => service[method](request, metadata, { deadline: Date.now() + 60_000 }).toArray();

try {
  const queries = { inputs: { input: { values } } };
  const [{ provenance, results }] = await ask("ScoreInfluence", { model: { name }, queries, topK: 3 });
  const [{ rows, scores, value }] = results;
  // Naming the version keeps both answers on one model, even if it is retrained between them.
  const model = { name, version: provenance.version };
  const [{ group }] = await ask("ApproxLeaveOneOut", { model, rows: { rows }, group: { queries } });
  console.log(JSON.stringify({ measure: provenance.measure, value, rows, scores, changeWithout: group.change[0] }));
} catch (error) {
  console.error(error.code in grpc.status ? `${grpc.status[error.code]}: ${error.details}` : error);
  process.exitCode = 1;
} finally {
  service.close();
}
