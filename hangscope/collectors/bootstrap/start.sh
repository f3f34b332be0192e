# Starts the collector on a host: an installed one of this version, or else the receiver, on any
# Python that will do. Neither reads its input until it is sure to stay.
#
# The lines are joined into one, since a login shell may be csh. So each statement needs its
# semicolon, and there can be no exclamation mark.

here=$1; python=$2; shift 2;
request=$4;

for program in "$here" hangscope "$HOME/.local/bin/hangscope"; do
  command -v "$program" >/dev/null || continue;
  "$program" attach --serve-if-same "$request" && exit;
  [ $? -gt 128 ] && exit 1;
done;

for program in "$python" python3 python; do
  command -v "$program" >/dev/null && "$program" -ISc "$@" && exit;
done;

# The job's own, with the libraries that the job has loaded. It may lie in a container. Only this
# user's processes count: root must not run a program that another user has named.
tried=;
for process in /proc/[0-9]*; do
  [ -O "$process" ] && [ -x "$process/exe" ] || continue;
  program=$(readlink "$process/exe");
  case ${program##*/} in python*) ;; *) continue;; esac;
  root=$process/root;
  [ "$program" -ef "$process/exe" ] && root=;
  case $tried in *":${root:+inside}$program:"*) continue;; esac;
  tried=$tried:${root:+inside}$program:;
  loader=; libraries=;
  while read -r _ _ _ _ _ file; do
    case $file in
      /*/ld-*.so*) loader=$root$file;;
      /*/lib*.so*) case $libraries in *"$root${file%/*}:"*) ;; *) libraries=$libraries$root${file%/*}:;; esac;;
    esac;
  done <"$process/maps";
  ${loader:+"$loader" --library-path "${libraries%:}"} "$root$program" -ISc "$@" && exit;
done;

echo "hangscope: no Python will do" >&2; exit 1
