"""Other ways to embed texts with a model: mean pooling, from text to vector.

Each maker returns functions from padded batches to hidden states, one for each way of using the
threads. The benchmark picks the fastest, and the best size of batch.
"""

import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ctranslate2
import nncf
import numpy as np
import onnx
import onnxruntime
import openvino
import torch
import transformers
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model

THREADS = torch.get_num_threads()
nncf.set_log_level(logging.ERROR)


def export_folder(name):
    folder = Path("build/peers", name.replace("/", "--"))
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def padded_batches(rows, token_budget):
    """Sorted by length, so that little is padding. Yields the rows' numbers, ids and mask."""
    order = sorted(range(len(rows)), key=lambda index: -len(rows[index]))
    while order:
        length = len(rows[order[0]])
        numbers, order = order[: (size := max(token_budget // length, 1))], order[size:]
        ids, mask = np.zeros((2, len(numbers), length), np.int64)
        for place, number in enumerate(numbers):
            ids[place, : len(rows[number])] = rows[number]
            mask[place, : len(rows[number])] = 1
        yield numbers, ids, mask


def embed(run, splitter, token_budget, texts):
    encodings = splitter.encode_batch_fast(texts) if texts[1:] else [splitter.encode(texts[0])]
    batches = list(padded_batches([encoding.ids for encoding in encodings], token_budget))
    vectors = [None] * len(texts)
    for (numbers, _, mask), states in zip(batches, run([b[1:] for b in batches]), strict=True):
        weights = (mask / mask.sum(1, keepdims=True)).astype(np.float32)
        for number, vector in zip(numbers, np.einsum("bt,bth->bh", weights, states), strict=True):
            vectors[number] = vector
    return np.stack(vectors)


class _HiddenStates(torch.nn.Module):
    def __init__(self, name, **options):
        super().__init__()
        self.model = transformers.AutoModel.from_pretrained(name, **options)
        self.model.pooler = None
        self.eval()

    def forward(self, ids, mask):
        return self.model(ids, mask)[0]


def padded_example(calibration):
    """A tracer must see padding, or it leaves the mask out."""
    batch = next(b[1:] for b in padded_batches(calibration, 256) if not b[2].all())
    return tuple(map(torch.from_numpy, batch))


def is_bert(name):
    return transformers.AutoConfig.from_pretrained(name).model_type == "bert"


def with_transformers(dtype):
    def make(name, _):
        model = _HiddenStates(name, dtype=dtype)

        @torch.inference_mode()
        def run(batches):
            return [model(*map(torch.from_numpy, batch)).float().numpy() for batch in batches]

        return [run]

    return make


def fused_graph(model):
    """The graph that ONNX Runtime's BERT optimizer aims at, with every fusion in place."""
    nodes, constants, config = [], [], model.config

    def add(operator, *inputs, outputs=1, **attributes):
        names = []
        for input in inputs:
            if isinstance(input, torch.Tensor):
                constants.append(
                    numpy_helper.from_array(input.detach().numpy(), f"c{len(constants)}")
                )
            names.append(input if isinstance(input, str) else constants[-1].name)
        results = [f"n{len(nodes)}_{index}" for index in range(outputs)]
        domain = "" if operator == "MatMul" else "com.microsoft"
        nodes.append(
            helper.make_node(operator, names, results, results[0], domain=domain, **attributes)
        )
        return results if outputs > 1 else results[0]

    def add_and_normalize(input, block, residual):
        product, norm = add("MatMul", input, block.dense.weight.T), block.LayerNorm
        return add(
            "SkipLayerNormalization",
            product,
            residual,
            norm.weight,
            norm.bias,
            block.dense.bias,
            epsilon=norm.eps,
        )

    tables = model.embeddings
    hidden, lengths = add(
        "EmbedLayerNormalization",
        *("ids", "types", tables.word_embeddings.weight, tables.position_embeddings.weight),
        *(
            tables.token_type_embeddings.weight,
            tables.LayerNorm.weight,
            tables.LayerNorm.bias,
            "mask",
        ),
        outputs=2,
        epsilon=config.layer_norm_eps,
    )
    for layer in model.encoder.layer:
        qkv = [getattr(layer.attention.self, name) for name in ("query", "key", "value")]
        weight, bias = torch.cat([p.weight for p in qkv]).T, torch.cat([p.bias for p in qkv])
        context = add(
            "Attention", hidden, weight, bias, lengths, num_heads=config.num_attention_heads
        )
        hidden = add_and_normalize(context, layer.attention.output, hidden)
        inner = layer.intermediate.dense
        activated = add("BiasGelu", add("MatMul", hidden, inner.weight.T), inner.bias)
        hidden = add_and_normalize(activated, layer.output, hidden)

    inputs = [
        helper.make_tensor_value_info(n, TensorProto.INT32, ["b", "t"])
        for n in ("ids", "types", "mask")
    ]
    output = helper.make_tensor_value_info(
        hidden, TensorProto.FLOAT, ["b", "t", config.hidden_size]
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(
        helper.make_graph(nodes, "bert", inputs, [output], constants),
        opset_imports=opsets,
        ir_version=9,
    )


def export_graph(name, calibration, path):
    """With whatever fusions ONNX Runtime's optimizer for transformers finds."""
    model, axes = _HiddenStates(name), {0: "b", 1: "t"}
    example = tuple(part.int() for part in padded_example(calibration))
    names = {"input_names": ["ids", "mask"], "dynamic_axes": {"ids": axes, "mask": axes}}
    torch.onnx.export(model, example, path, dynamo=False, opset_version=17, **names)
    sizes = model.model.config.num_attention_heads, model.model.config.hidden_size
    optimize_model(str(path), "bert", *sizes, opt_level=0).save_model_to_file(str(path))


def with_onnxruntime(name, calibration):
    path = export_folder(name) / "int8.onnx"
    if not path.exists():
        floats = path.with_stem("fp32")
        if is_bert(name):
            onnx.save(fused_graph(transformers.AutoModel.from_pretrained(name)), floats)
        else:
            export_graph(name, calibration, floats)
        quantize_dynamic(
            floats,
            path,
            op_types_to_quantize=["MatMul", "Attention"],
            per_channel=True,
            # Without VNNI, full-range weights saturate.
            reduce_range="vnni" not in Path("/proc/cpuinfo").read_text(),
            extra_options={"DefaultTensorType": TensorProto.FLOAT},
        )
    onnxruntime.disable_telemetry_events()

    def runner(threads, callers):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session, pool = onnxruntime.InferenceSession(path, options), ThreadPoolExecutor(callers)

        has_types = len(session.get_inputs()) == 3

        def one(batch):
            ids, mask = (array.astype(np.int32) for array in batch)
            types = {"types": np.zeros_like(ids)} if has_types else {}
            return session.run(None, {"ids": ids, "mask": mask} | types)[0]

        return lambda batches: list((pool.map if callers > 1 else map)(one, batches))

    return [runner(THREADS, 1), runner(1, THREADS)]


def with_openvino(name, calibration, int8=True):
    """Without int8, it takes bfloat16 where the CPU has it."""
    path = export_folder(name) / ("int8.xml" if int8 else "float.xml")
    if not path.exists():
        example = padded_example(calibration)
        model = openvino.convert_model(
            _HiddenStates(name), example_input=example, input=[[-1, -1]] * 2
        )
        if int8:
            batches = [{"ids": b[1], "mask": b[2]} for b in padded_batches(calibration, 64)]
            kind = nncf.ModelType.TRANSFORMER
            model = nncf.quantize(
                model, nncf.Dataset(batches), model_type=kind, subset_size=len(batches)
            )
        openvino.save_model(model, path, False)

    def compiled(**options):
        options |= {"INFERENCE_NUM_THREADS": THREADS, "ENABLE_CPU_PINNING": False}
        return openvino.Core().compile_model(path, "CPU", options)

    request = compiled(PERFORMANCE_HINT="LATENCY").create_infer_request()
    queue = openvino.AsyncInferQueue(compiled(NUM_STREAMS=str(THREADS)), THREADS)
    queue.set_callback(lambda done, slot: slot.append(done.get_output_tensor(0).data.copy()))

    def in_streams(batches):
        slots = [[] for _ in batches]
        for batch, slot in zip(batches, slots, strict=True):
            queue.start_async(batch, slot)
        queue.wait_all()
        return [slot[0] for slot in slots]

    return [lambda batches: [request.infer(batch)[0] for batch in batches], in_streams]


def with_ctranslate2(name, _):
    path = export_folder(name) / "ctranslate2"
    if not path.exists():
        ctranslate2.converters.TransformersConverter(name).convert(str(path), quantization="int8")

    def runner(threads, callers):
        encoder = ctranslate2.Encoder(
            str(path), compute_type="int8", intra_threads=threads, inter_threads=callers
        )
        pool = ThreadPoolExecutor(callers)

        def one(batch):
            rows = [ids[mask == 1].tolist() for ids, mask in zip(*batch, strict=True)]
            return np.array(encoder.forward_batch(rows).last_hidden_state)

        return lambda batches: list((pool.map if callers > 1 else map)(one, batches))

    return [runner(THREADS, 1), runner(1, THREADS)]


PEERS = {
    "transformers fp32": with_transformers(torch.float32),
    "ONNX Runtime int8": with_onnxruntime,
    "OpenVINO int8": with_openvino,
    "CTranslate2 int8": with_ctranslate2,
}
if torch.ops.mkldnn._is_mkldnn_bf16_supported():
    PEERS["transformers bf16"] = with_transformers(torch.bfloat16)
# CTranslate2 runs neither MPNet nor ModernBERT.
PEERS_OF_ANY_FAMILY = {
    name: make for name, make in PEERS.items() if not name.startswith("CTranslate2")
}
