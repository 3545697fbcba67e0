// Stands in for NVRTC. Its "cubin" is a size followed by a shared library from the host's compiler.
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <regex>
#include <sstream>
#include <string>

namespace {
struct Program { std::string source, log, cubin; };

std::string contents(const std::string& path) {
  std::stringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

// `asm("a.b.b32 ..." : "=r"(y) : "r"(x))` becomes `a_b(x, y)`. A block goes by its first opcode.
std::string as_call(const std::string& statement) {
  static const std::regex opcode(R"re("(?:\{[^;]*; )?([\w.]+?)(\.L1::\w+)?(\.v\d)?(\.[bu]\d+)?[ ;])re"), operand(R"re("(=?)\w"\(([\w.]+)\))re");
  std::smatch found;
  std::regex_search(statement, found, opcode);
  std::string name = found[1], inputs, outputs;
  std::replace(name.begin(), name.end(), '.', '_');
  for (std::sregex_iterator each(statement.begin(), statement.end(), operand), end; each != end; ++each)
    ((*each)[1].length() ? outputs : inputs) += "," + (*each)[2].str();
  return name + "(" + (inputs + outputs).erase(0, 1);
}

std::string translate(const std::string& source) {
  std::string text = "#include \"prelude.h\"\nnamespace kernel {\n";
  size_t done = 0;
  for (size_t start; (start = source.find("asm ", done)) != source.npos;) {
    size_t end = source.find(");", start);
    text += source.substr(done, start - done) + as_call(source.substr(start, end - start));
    done = end;
  }
  text += source.substr(done);
  std::smatch entry;
  std::string head = source.substr(source.find("extern \"C\""), 200);
  std::regex_search(head, entry, std::regex(R"(bounds__\((\d+)[^)]*\)\s+(\w+))"));
  return text + "extern \"C\" void entry(const void* arguments) { " + entry[2].str() + "(*(const info_st*)arguments); }\n" +
         "extern \"C\" const unsigned argument_bytes = sizeof(info_st), max_threads = " + entry[1].str() + ";\n}\n";
}
}  // namespace

extern "C" {
// No real NVRTC has this version, so no real cache entry can be mistaken for ours.
int nvrtcVersion(int* major, int* minor) { return *major = 13, *minor = 999, 0; }
const char* nvrtcGetErrorString(int) { return "emulated NVRTC failed"; }
int nvrtcCreateProgram(Program** program, const char* source) { return *program = new Program{source, "", ""}, 0; }
int nvrtcDestroyProgram(Program** program) { return delete *program, 0; }
int nvrtcGetProgramLogSize(Program* program, size_t* size) { return *size = program->log.size() + 1, 0; }
int nvrtcGetProgramLog(Program* program, char* log) { return strcpy(log, program->log.c_str()), 0; }
int nvrtcGetCUBINSize(Program* program, size_t* size) { return *size = program->cubin.size(), 0; }
int nvrtcGetCUBIN(Program* program, char* cubin) { return program->cubin.copy(cubin, program->cubin.npos), 0; }

int nvrtcCompileProgram(Program* program) {
  std::string folder = BUILD_FOLDER "/kernel-XXXXXX";
  if (!mkdtemp(folder.data())) return 1;
  std::ofstream(folder + "/kernel.cpp") << translate(program->source);
  int status = system(("cd '" + folder + "' && c++ -std=c++20 -O1 -fno-strict-aliasing -w -shared -fPIC " +
                       "-I'" SOURCE_FOLDER "' kernel.cpp -o kernel.so 2>log").c_str());
  std::string library = contents(folder + "/kernel.so");
  size_t size = library.size();
  program->cubin = std::string((const char*)&size, sizeof size) + library;
  program->log = contents(folder + "/log").substr(0, 4000);
  std::filesystem::remove_all(folder);
  return status != 0;
}
}
