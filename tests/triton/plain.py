"""tritonclient with no SDK."""

import json
import queue

import numpy as np
import tritonclient.grpc as grpc
from tritonclient.utils import InferenceServerException


def tensors(inputs):
    made = []
    for name, value in inputs.items():
        values = value if isinstance(value, list) else [value]
        if isinstance(value, bool):
            array, dtype = np.array(values), "BOOL"
        else:
            encoded = [json.dumps(each) if isinstance(each, dict) else each for each in values]
            array, dtype = (
                np.array([e.encode() if isinstance(e, str) else e for e in encoded], object),
                "BYTES",
            )
        made.append(grpc.InferInput(name, list(array.shape), dtype).set_data_from_numpy(array))
    return made


def infer(url, inputs, model="omni", headers=None, **options):
    """Every response of one request. An error is raised."""
    arrived, results = queue.SimpleQueue(), []
    with grpc.InferenceServerClient(url) as client:
        client.start_stream(lambda result, error: arrived.put(error or result), headers=headers)
        arrays = inputs if isinstance(inputs, list) else tensors(inputs)
        try:
            client.async_stream_infer(model, arrays, **options)
        except InferenceServerException as error:
            if "through provided callback" not in str(error):  # as for a stream that was refused at once
                raise
        while not results or not results[-1].get_response().parameters["triton_final_response"].bool_param:
            if isinstance(result := arrived.get(timeout=120), Exception):
                raise result
            results.append(result)
    return results


def event(result):
    return json.loads(result.as_numpy("event")[0])


def text(results):
    return b"".join(out[0] for each in results if (out := each.as_numpy("text_output")) is not None).decode()
