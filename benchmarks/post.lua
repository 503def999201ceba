-- For wrk: POST files round-robin, and print the results as JSON.
-- Arguments: wrk's thread count, then the paths.
local requests, request_count, next_thread_index = {}, 0, 0

function setup(thread)
  thread:set("thread_index", next_thread_index)
  next_thread_index = next_thread_index + 1
end

-- Each thread reads only its own files. wrk starts its clock after the last init(), while the
-- earlier threads are already sending, so a slow init() would inflate the rate.
function init(args)
  local thread_count, path_count = tonumber(args[1]), #args - 1
  for index = thread_index, math.max(path_count, thread_count) - 1, thread_count do
    local file = assert(io.open(args[index % path_count + 2], "rb"))
    table.insert(requests, wrk.format("POST", nil, { ["Content-Type"] = "application/octet-stream" }, file:read("*a")))
    file:close()
  end
end

function request()
  request_count = request_count + 1
  return requests[request_count % #requests + 1]
end

function done(summary, latency)
  local errors = summary.errors
  print(string.format(
    '{"requests_per_second": %f, "p50_ms": %f, "p99_ms": %f, "failure_count": %d}',
    (summary.requests - errors.status) / summary.duration * 1e6,
    latency:percentile(50) / 1e3, latency:percentile(99) / 1e3,
    errors.status + errors.connect + errors.read + errors.write + errors.timeout))
end
