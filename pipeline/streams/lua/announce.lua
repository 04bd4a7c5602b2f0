-- Announces a policy version, unless a later one is known. So anyone may repeat it after Redis lost its data.
-- ARGV: the version (0: only ask), its announcement. Returns the current version and the latest announcement.

ignore_maxmemory()
if tonumber(ARGV[1]) > announced_version() then
  redis.call('XADD', run .. 'policy', 'MAXLEN', 1, ARGV[1] .. '-0', 'json', ARGV[2])
end
local _, latest = announced_version()
return { current_version(), latest or '' }
