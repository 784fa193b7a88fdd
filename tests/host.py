"""One of the processes of `test_hosts`: `host.py ADDRESS ID`. Prints its results as JSON."""

import importlib.util
import json
import sys

import jax
import numpy as np
from jax import NamedSharding, P
from jax.sharding import AxisType, Mesh

import jppl
from support import draw_head_batch
from toy import BOS, PARAMS, VOCAB, apply, make_corpus

SHARES = [make_corpus(0, [900, 3, 40, 0, 17] * 3), make_corpus(1, [5, 66])]
HALVED = {name: weights / 2 for name, weights in PARAMS.items()}
OPTIONS = {"window": 40, "bos_id": BOS, "batch_size": 3}


def make_long_tally(process):
    """More than 2**31 tokens, and a count that float32 cannot hold."""
    one = jppl.Tally.from_token_nll(np.full(1001 + 2 * process, 2.0 + process))
    return jax.lax.fori_loop(0, 22, lambda _, t: t + t, one) + one


def head_inputs():
    (hidden, kernel, _), targets, mask = draw_head_batch(0, (4, 13), vocab=702)
    return hidden, kernel, targets, mask


@jax.jit
def head_tally(hidden, kernel, targets, mask):
    return jppl.tally(jppl.Head(hidden, kernel), targets, mask)


def put_array(x, mesh, spec):
    sharding = NamedSharding(mesh, spec)
    return jax.make_array_from_callback(x.shape, sharding, np.asarray(x).__getitem__)


def iter_then_raise(documents, error, fails):
    yield from documents
    if fails:
        raise error


def nan_after_2(_, tokens):
    return jax.numpy.where(tokens[..., None] == 2, np.nan, np.zeros((1, 1, 4), np.float32))


def call_or_describe_error(run):
    try:
        return run()
    except BaseException as error:
        return repr(error)


def run_lm_eval(mesh, count=40):
    """The results of some requests, and how many of their rows this process read."""
    from lm_eval.api.instance import Instance

    import jppl.lm_eval

    requests = [
        Instance("loglikelihood", {}, (f"{1 + i // 4} 20", f" {1 + i % 4}" * (1 + i % 4 // 3)), i)
        for i in range(count)
    ]
    lm = jppl.lm_eval.LM(
        apply, PARAMS, lambda text: list(map(int, text.split())), mesh=mesh, **OPTIONS
    )
    score, rows = lm._score, []
    lm._score = lambda documents, **options: rows.extend(documents) or score(documents, **options)
    return lm.loglikelihood(requests), len(rows)


def main(address, process):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        coordinator_address=address,
        num_processes=2,
        process_id=process,
        local_device_ids=[0, 1],
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    results = {"stream": make_long_tally(process).sum_across_hosts().sum_across_hosts().summary()}
    mesh = jax.make_mesh((2, 2), ("data", "model"), (AxisType.Explicit,) * 2)
    specs = (P("data"), P(None, "model"), P("data"), P("data"))
    sharded = [put_array(x, mesh, spec) for x, spec in zip(head_inputs(), specs, strict=True)]
    results["global"] = head_tally(*sharded).sum_across_hosts().summary()

    def evaluate(documents, model=apply, params=PARAMS, **options):
        options = {**OPTIONS, "mesh": mesh, **options}
        return call_or_describe_error(
            lambda: jppl.evaluate(model, params, documents, **options).to_dict()
        )

    results["unequal"] = evaluate(SHARES[process])
    results["failing"] = evaluate(SHARES[process] + [[1, VOCAB]] * process)
    results["one empty"] = evaluate(SHARES[1] * process)
    results["packed"] = evaluate(SHARES[process], pack=True)
    results["the same"] = evaluate(SHARES[1])
    results["the same, and long"] = evaluate(iter_then_raise(SHARES[0] * 3, OSError, True))
    results["other options"] = evaluate(SHARES[process], stride=5 + process)
    results["bad option"] = evaluate(SHARES[process], stride=process)
    results["interrupted"] = evaluate(
        iter_then_raise(make_corpus(process, [900] * 9), KeyboardInterrupt, process)
    )
    results["unreadable"] = evaluate(iter_then_raise([], OSError, 1 - process))
    results["broken model"] = evaluate(SHARES[process], apply if process else lambda *_: 1 / 0)
    results["NaN"] = evaluate([[1, 1]] + [[2, 1]] * process, nan_after_2, check_causal=False)

    reversed_mesh = Mesh(mesh.devices[::-1], mesh.axis_names, mesh.axis_types)
    kernel = put_array(PARAMS["kernel"], reversed_mesh, P(None, "model"))
    moved = {**PARAMS, "kernel": kernel}
    results["weights reordered"] = evaluate(SHARES[process], params=moved)
    results["mesh reordered"] = evaluate(SHARES[process], mesh=reversed_mesh)

    def score():
        return jppl.score(apply, PARAMS, SHARES[process] * 3, mesh=mesh, **OPTIONS)

    results["scored"] = [document.total_nll for document in score()]
    results["abandoned"] = call_or_describe_error(
        lambda: len(list(score())) if process else next(score()).id
    )
    models = (apply, PARAMS), (apply, HALVED)
    results["divergence"] = jppl.divergence(
        *models, SHARES[process], mesh=mesh, **OPTIONS
    ).to_dict()
    if importlib.util.find_spec("lm_eval"):
        results["lm-eval"] = run_lm_eval(mesh)
        results["lm-eval, one request"] = run_lm_eval(mesh, 1)
        results["lm-eval, other requests"] = call_or_describe_error(
            lambda: run_lm_eval(mesh, 1 + process)
        )
    print(json.dumps(results))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
