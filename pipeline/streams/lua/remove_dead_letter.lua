-- Deletes the dead letter whose entry is ARGV[1], and frees its images.

ignore_maxmemory()
redis.call('XDEL', run .. DEAD, ARGV[1])
set_images(DEAD, ARGV[1], '')
return 0
