"""Serves one engine over HTTP and gRPC.

A request passes through these files on its way in:

    http/ or grpc/        receive the request's bytes
    service.py            tracks it as a `Job` (job.py) and admits it to the queue (admission.py), so that the protocol
                          may parse it into a `Call` (call.py)
    preparation.py        checks it (limits.py) and tokenizes each prompt into an engine `Request`
    engine_thread.py      passes those to `Engine.add` and steps the engine

Its tokens come back through these:

    output_processor.py   turns each step's outputs into `Choice`s, with the help of parsers/
    job.py                buffers the choices until the client can take them
    http/ or grpc/        write them as the protocol's reply

lifecycle.py starts and stops the server with the settings in config.py and the credentials in security.py.
monitoring/ has the metrics and the profiler.
"""
