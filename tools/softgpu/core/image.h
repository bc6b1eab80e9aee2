// What the stand-in linker passes off as a CUBIN: PTX texts under a line that names the target.
#pragma once
#include <cstring>
#include <string>
#include <vector>

namespace softgpu {

struct Image {
  static constexpr char MAGIC[] = "// softgpu image for sm_";
  static constexpr char SEPARATOR = '\f';
  int architecture = 0;  // 80 for sm_80; 0 for bare PTX, which any later GPU can compile
  std::vector<std::string> texts{};

  static Image parse(const char *bytes) {
    if (strncmp(bytes, MAGIC, strlen(MAGIC))) return {0, {bytes}};
    Image image{atoi(bytes + strlen(MAGIC))};
    for (const char *at = strchrnul(bytes, SEPARATOR), *end; *at; at = end)
      image.texts.emplace_back(at + 1, end = strchrnul(at + 1, SEPARATOR));
    return image;
  }

  std::string bytes() const {
    std::string all = MAGIC + std::to_string(architecture) + "\n";
    for (const std::string &text : texts) all += SEPARATOR + text;
    return all + '\0';
  }
};

}  // namespace softgpu
