-- Extends a consumer's lease and squares Redis's list of what it holds with its own. What it does not list
-- is given back at no cost in attempts: it let the job go, or never saw the reply that carried it.
-- ARGV: stream, consumer, lease in ms (0: leave), info; then entry, attempt, reply, id for each job held.
-- Returns whether Redis knew the consumer, and the entries that it has lost: taken over, or cancelled.

local stream, consumer, lease = ARGV[1], ARGV[2], tonumber(ARGV[3])

ignore_maxmemory()
ensure_group(stream)

local known = redis.call('HEXISTS', run .. 'info:' .. stream, consumer)
local attempts, lost = {}, {}
local pending = held_by(stream, consumer, 1000000)
for _, line in ipairs(pending) do attempts[line[1]] = line[4] end

for i = 5, #ARGV, 4 do
  local entry = ARGV[i]
  if attempts[entry] ~= tonumber(ARGV[i + 1]) then
    lost[#lost + 1] = entry
  else
    attempts[entry] = nil
    if not live(ARGV[i + 2], ARGV[i + 3], stream, entry) then
      remove(stream, entry)
      lost[#lost + 1] = entry
    end
  end
end

for entry, attempt in pairs(attempts) do release(stream, entry, attempt - 1) end

if lease > 0 then
  enrol(stream, consumer, lease, ARGV[4])
else
  dismiss(stream, consumer)
end
return { known, lost }
