"""Serves one engine over HTTP and gRPC.

A request passes through these files on its way in:

    http/ or grpc/        read the request and convert it to a `Call` (call.py)
    service.py            opens a `Job` for it (job.py) and admits it to the queue (admission.py)
    preparation.py        checks it (limits.py) and tokenizes each prompt into an engine `Request`
    engine_thread.py      passes those to `Engine.add` and steps the engine

Its tokens come back through these:

    output_processor.py   turns each step's outputs into `Choice`s, with the help of parsers/
    job.py                buffers the choices until the client can take them
    http/ or grpc/        write them as the protocol's reply

lifecycle.py starts and stops the server with the settings in config.py and the credentials in security.py.
monitoring/ has the metrics and the profiler.
"""
