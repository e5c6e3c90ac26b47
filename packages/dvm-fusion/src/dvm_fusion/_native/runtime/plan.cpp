#include "runtime/plan.h"

namespace dvm {
namespace {

Positions positions(const Description& list, int64_t first, int64_t end) {
  return list.map([&](const Description& item) { return int(item.integer(first, end)); });
}

// Empty for None.
Callback callback(const Description& item) { return item.is_none() ? Callback() : item.object<Callback>(); }

struct Decoder {
  int numbers, values;

  Value value(const Description& in) const {
    const std::string& kind = in["kind"].text();
    require_of_plan(kind == "external" || kind == "buffer" || kind == "view", "a value of an unknown kind");
    Value value{};
    value.kind = kind == "view" ? Value::kView : kind == "buffer" ? Value::kBuffer : Value::kExternal;
    value.dtype = in["dtype"].integer(kind == "buffer" ? 0 : -1, kDTypes);
    value.shape = positions(in["shape"], 0, numbers), value.strides = positions(in["strides"], 0, numbers);
    require_of_plan(value.shape.size() == value.strides.size(), "a shape and its strides differ in length");
    if (kind == "view") value.base = in["base"].integer(0, values), value.offset = in["offset"].integer(0, numbers);
    return value;
  }

  Evaluate evaluate(const Description& in) const {
    const auto source = [&](const Description& own) {
      const std::string& name = own["attribute"].text();
      const auto attribute = name == "size"     ? host::Attribute::kSize
                             : name == "stride" ? host::Attribute::kStride
                                                : host::Attribute::kValue;
      return Evaluate::Source{int(own["number"].integer(0, numbers)), int(own["value"].integer(0, values)), attribute,
                              int(own["dimension"].integer(0))};
    };
    const auto result = [&](const Description& own) {
      return Evaluate::Result{
          int(own["number"].integer(0, numbers)), {own["formula"], numbers}, own["otherwise"].object<Callback>()};
    };
    return {in["sources"].map(source), in["results"].map(result)};
  }

  LaunchKernel launch(const Description& in, size_t supplied = 0) const {
    LaunchKernel made{in["kernel"].object<std::shared_ptr<Kernel>>(),
                      positions(in["operands"], 0, values),
                      positions(in["sizes"], 0, numbers),
                      positions(in["scalars"], 0, numbers),
                      positions(in["symbols"], 0, numbers),
                      positions(in["links"], -1, values),
                      in["diverted"].object<Callback>()};
    const Program& program = made.kernel->program;
    require_of_plan(supplied + made.operands.size() == program.tensors.size() &&
                        made.sizes.size() == size_t(program.size_count) &&
                        made.scalars.size() == program.scalars.size(),
                    "a launch does not fit its kernel");
    made.links.resize(program.tensors.size(), -1);
    return made;
  }

  LaunchKernel mod(const Description& in) const {
    LaunchKernel made = launch(in, kSuppliedToMods);
    const Program& program = made.kernel->program;
    require_of_plan(program.axes.size() == 1 && !program.has_reduced_axes, "a mod is no plain loop");
    for (size_t t = 0; t < program.tensors.size(); ++t) {
      const TensorInfo& tensor = program.tensors[t];
      const bool has_dtype = t >= kSuppliedToMods || tensor.dtype == (t ? DType::kInt32 : DType::kFloat32);
      require_of_plan(tensor.written == !t && has_dtype, "a mod does not take scores and their indices");
    }
    return made;
  }

  Contract contract(const Description& in) const {
    Contract made{};
    made.name = in["name"].text(), made.prepare = contraction_named(in["operation"].text());
    made.settings = in["settings"];
    if (!in["tuning"].is_none()) made.tuning = Tuning(in["tuning"]);
    made.operands = positions(in["operands"], -1, values), made.results = positions(in["results"], -1, values);
    made.dtypes = positions(in["dtypes"], 0, kDTypes);
    require_of_plan(made.dtypes.size() == made.operands.size() + made.results.size(), "a contraction lacks dtypes");
    made.may_round = callback(in["may_round"]);
    made.library = callback(in["library"]);
    require_of_plan(!made.library || (made.operands.size() == 3 && made.results.size() == 1),
                    "only a single matmul can go to the library");
    if (!made.library) {
      made.set = &instruction_set_named(in["instruction_set"].text());
      made.microkernel = &microkernel_named(*made.set, in["microkernel"].text());
    }
    made.unless_finite = -1;
    if (const Description& fallback = in["fallback"]; !fallback.is_none()) {
      made.unless_finite = int(fallback["unless_finite"].integer(0, made.operands.size()));
      made.library = fallback["call"].object<Callback>();
    }
    const char* const names[Contract::kParts] = {"prologue", "score_mod", "mask_mod", "epilogue"};
    for (int part = 0; part < Contract::kParts; ++part) {
      const bool is_mod = part == Contract::kScoreMod || part == Contract::kMaskMod;
      if (const Description& own = in[names[part]]; !own.is_none()) made.parts[part] = is_mod ? mod(own) : launch(own);
    }
    if (const auto& epilogue = made.parts[Contract::kEpilogue]; epilogue && !in["output_stage"].is_none())
      made.stage.emplace(in["output_stage"], epilogue->operands.size());
    return made;
  }

  static Bands bands(const Description& in) {
    const int slabs = in["slabs"].integer(0, 256);
    const auto layer = [&](const Description& own) {
      return Bands::Layer{int(own["images"].integer(-1, slabs)), int(own["result"].integer(-1, slabs)),
                          positions(own["epilogue"], -1, slabs)};
    };
    return {in["layers"].map(layer), slabs};
  }

  Step step(const Description& in) const {
    const std::string& kind = in["kind"].text();
    if (kind == "evaluate") return evaluate(in);
    if (kind == "conform") return Conform{int(in["value"].integer(0, values)), in["copy"].object<Callback>()};
    if (kind == "launch") return launch(in);
    if (kind == "horizontal_fusion")
      return HorizontalFusion{in["launches"].map([&](const Description& item) { return launch(item); })};
    if (kind == "contract") return contract(in);
    if (kind == "bands") return bands(in);
    if (kind == "call") return Call{in["function"].object<Callback>(), int(in["result"].integer(0, values))};
    require_of_plan(kind == "free", "a step of an unknown kind");
    return Free{positions(in["values"], 0, values)};
  }
};

void check_layers(const Bands& bands, const Step* next, const Step* end) {
  require_of_plan(bands.layers.size() > 1, "bands need several layers");
  for (const Bands::Layer& layer : bands.layers) {
    const Contract* step = next < end ? std::get_if<Contract>(next++) : nullptr;
    require_of_plan(step && step->set && step->unless_finite < 0 && !step->parts[Contract::kPrologue],
                    "a layer in bands is no plain contraction");
    const std::optional<LaunchKernel>& epilogue = step->parts[Contract::kEpilogue];
    require_of_plan(layer.epilogue.size() == (epilogue ? epilogue->operands.size() : 0) &&
                        (layer.images < 0) == (&layer == &bands.layers[0]),
                    "the slabs do not fit their layer");
  }
}

}  // namespace

Plan::Plan(const Description& in) {
  numbers = in["numbers"].map([](const Description& item) { return item.is_none() ? Number{} : Number::from(item); });
  const Decoder decoder{int(numbers.size()), int(in["values"].list().size())};
  values = in["values"].map([&](const Description& item) { return decoder.value(item); });
  inputs = in["inputs"].integer(0, decoder.values + 1);
  steps = in["steps"].map([&](const Description& item) { return decoder.step(item); });
  result = in["result"].object<Callback>();
  arena_order = positions(in["arena_order"], -decoder.values, decoder.values);
  arena_limit = in["arena_limit"].integer(0, INT64_MAX / 2);

  require_of_plan(!steps.empty() && std::holds_alternative<Evaluate>(steps[0]), "it does not begin with its sizes");
  for (const Evaluate::Source& source : std::get<Evaluate>(steps[0]).sources)
    require_of_plan(source.value < inputs, "its first sizes are not read from its inputs");
  for (const Step& step : steps)
    if (const auto* bands = std::get_if<Bands>(&step)) check_layers(*bands, &step + 1, steps.data() + steps.size());
  for (const Value& value : values)
    require_of_plan(value.kind != Value::kView ||
                        (values[value.base].kind != Value::kView && values[value.base].dtype == value.dtype),
                    "a view of a view, or of another dtype");
  for (const int event : arena_order)
    require_of_plan(values[event < 0 ? ~event : event].kind == Value::kBuffer, "only buffers live in the arena");
}

}  // namespace dvm
