// A GGUF file's vocabulary has up to half a million strings. Taken one by one in Python, they are
// the longest part of a start.
#include <string.h>

#include "api.h"

int32_t bitlean_join_strings(const char* data, int64_t* bytes, int64_t count, char* joined) {
  int64_t place = 0;
  for (int64_t i = 0; i < count; ++i) {
    uint64_t length;
    if (*bytes - place < 8) return 0;
    memcpy(&length, data + place, 8);
    place += 8;
    if (length > uint64_t(*bytes - place)) return 0;
    if (joined) {
      joined = static_cast<char*>(memcpy(joined, data + place, length)) + length;
      *joined++ = 0;
    }
    place += length;
  }
  *bytes = place;
  return 1;
}
