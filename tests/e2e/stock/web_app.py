"""A web application on the port that it is given, which tells what it was sent."""

import os
import sys
from pathlib import Path

from aiohttp import web

routes = web.RouteTableDef()


@routes.get("/")
@routes.get("/health")
async def home(request):
    return web.Response(text="<body>Hello</body>", content_type="text/html")


@routes.get("/missing")
async def missing(request):
    print(request.path)
    raise web.HTTPNotFound


@routes.get("/script.js")
async def script(request):
    if request.headers.get("If-None-Match") == '"1"':
        return web.Response(status=304)
    caching = {"ETag": '"1"', "Cache-Control": "max-age=31536000"}
    return web.Response(text="window.secret = 1", content_type="text/javascript", headers=caching)


@routes.post("/echo{rest:.*}")
async def echo(request):
    headers = {name.lower(): value for name, value in request.headers.items()}
    has_key = headers.get("x-gpufleet-service-key") == os.environ["GPUFLEET_SERVICE_KEY"]
    size = len(await request.content.read())
    return web.json_response(
        {"target": request.raw_path, "size": size, "headers": headers, "has_key": has_key}
    )


@routes.get("/meddle")
async def meddle(request):
    answer = web.Response(
        text="Set", headers={"X-Accel-Redirect": "/account", "Clear-Site-Data": '"cookies"'}
    )
    answer.set_cookie("shown", "1")
    answer.set_cookie("hidden", "2", httponly=True)
    return answer


@routes.post("/count")
async def count(request):
    with Path("count").open("a") as file:
        file.write("x")
        return web.Response(text=str(file.tell()))


@routes.post("/die")
async def die(request):
    os._exit(1)


@routes.get("/socket")
async def socket(request):
    await (peer := web.WebSocketResponse(protocols=["b"])).prepare(request)
    async for message in peer:
        if message.data == "close":
            await peer.close(code=4001)
        else:
            await (peer.send_str if isinstance(message.data, str) else peer.send_bytes)(message.data)
    return peer


app = web.Application()
app.add_routes(routes)
web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), shutdown_timeout=0.1)
